"""The protocols by which the engine knows kernels and devices."""
