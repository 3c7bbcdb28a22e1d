"""Pure planning: a shape, settings and measured rates become a Plan. No OpenCL, no threads."""
