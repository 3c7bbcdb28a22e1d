"""The back ends, each of which drives devices through one interface, such as OpenCL."""
