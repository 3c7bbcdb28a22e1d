"""The host's own work: BLAS, large copies and elementwise passes."""
