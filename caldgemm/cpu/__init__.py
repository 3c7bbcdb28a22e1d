"""The host's own work is done here: BLAS, large copies and elementwise passes."""
