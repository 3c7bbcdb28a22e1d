"""A back end drives devices through one programming interface, such as OpenCL."""
