"""Running a Plan: the shared tile queue, and the workers that draw from it."""
