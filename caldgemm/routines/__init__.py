"""The solvers: LU, Cholesky and triangular systems, on a device or else in LAPACK."""
