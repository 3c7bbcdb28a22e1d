"""From a shape, settings and measured rates to a Plan, with no device or thread."""
