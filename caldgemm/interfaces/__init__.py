"""These protocols are what the engine knows of kernels and of devices."""
