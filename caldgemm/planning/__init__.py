"""The planner turns a shape, settings and measured rates into a Plan, with no device or thread."""
