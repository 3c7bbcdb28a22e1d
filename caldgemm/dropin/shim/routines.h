/* The tables of the routines that the shim takes or watches. symbols.c makes their wrappers.
 *
 * A row has a routine's name in both cases, its parameters as in Fortran, and what a call means:
 * its flops, the size that --min-size is compared with, and each matrix's rows and columns as it is
 * stored. Right-hand sides are named c, since they are overwritten. routines.py runs the calls.
 */
#pragma once

#define STORED(trans, rows, columns)                                                               \
    {x->trans == NO_TRANS ? rows : columns, x->trans == NO_TRANS ? columns : rows}
#define TRIANGLE_EDGE (x->side == LEFT ? m : n)
/* A singular matrix is refused before the solve, and Cholesky stops at its first bad minor. */
#define UNLESS_FAILED(flops) (x->failure ? 0 : (flops))
#define LAST_MINOR (x->failure ? x->failure : n)
#define CHOLESKY_FLOPS (1.0 * LAST_MINOR * LAST_MINOR * LAST_MINOR / 3)

#define ROUTINES(BLAS, LAPACK)                                                                     \
    BLAS(dgemm, DGEMM, (trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc),           \
         .flops = 2.0 * m * n * k, .size = MIN(MIN(m, n), k),                                      \
         .a = STORED(trans_a, m, k), .b = STORED(trans_b, k, n), .c = {m, n})                      \
    BLAS(zgemm, ZGEMM, (trans_a, trans_b, m, n, k, z_alpha, a, lda, b, ldb, z_beta, c, ldc),       \
         .flops = 8.0 * m * n * k, .size = MIN(MIN(m, n), k), .is_complex = true,                  \
         .a = STORED(trans_a, m, k), .b = STORED(trans_b, k, n), .c = {m, n})                      \
    BLAS(dsyrk, DSYRK, (uplo, trans_a, n, k, alpha, a, lda, beta, c, ldc),                         \
         .flops = (n + 1.0) * n * k, .size = MIN(n, k), .a = STORED(trans_a, n, k), .c = {n, n})   \
    BLAS(dtrsm, DTRSM, (side, uplo, trans_a, diag, m, n, alpha, a, lda, c, ldc),                   \
         .flops = 1.0 * m * n * TRIANGLE_EDGE, .size = MIN(m, n),                                  \
         .a = {TRIANGLE_EDGE, TRIANGLE_EDGE}, .c = {m, n})                                         \
    LAPACK(dtrtrs, DTRTRS, (uplo, trans_a, diag, n, nrhs, a, lda, c, ldc, info),                   \
           .flops = UNLESS_FAILED(1.0 * n * n * nrhs), .size = MIN(n, nrhs),                       \
           .a = {n, n}, .c = {n, nrhs})                                                            \
    LAPACK(dpotrf, DPOTRF, (uplo, n, a, lda, info),                                                \
           .flops = CHOLESKY_FLOPS, .size = n, .a = {n, n})                                        \
    LAPACK(dpotrs, DPOTRS, (uplo, n, nrhs, a, lda, c, ldc, info),                                  \
           .flops = 2.0 * n * n * nrhs, .size = MIN(n, nrhs), .a = {n, n}, .c = {n, nrhs})         \
    LAPACK(dpotri, DPOTRI, (uplo, n, a, lda, info),                                                \
           .flops = UNLESS_FAILED(2.0 * n * n * n / 3), .size = n, .a = {n, n})                    \
    LAPACK(dposv, DPOSV, (uplo, n, nrhs, a, lda, c, ldc, info),                                    \
           .flops = CHOLESKY_FLOPS + UNLESS_FAILED(2.0 * n * n * nrhs), .size = n,                 \
           .a = {n, n}, .c = {n, nrhs})                                                            \
    LAPACK(dgetrf, DGETRF, (m, n, a, lda, ipiv, info),                                             \
           .flops = (MAX(m, n) - MIN(m, n) / 3.0) * MIN(m, n) * MIN(m, n), .size = MIN(m, n),      \
           .a = {m, n})                                                                            \
    LAPACK(dgetrs, DGETRS, (trans_a, n, nrhs, a, lda, ipiv, c, ldc, info),                         \
           .flops = 2.0 * n * n * nrhs, .size = MIN(n, nrhs), .a = {n, n}, .c = {n, nrhs})         \
    LAPACK(dgetri, DGETRI, (n, a, lda, ipiv, work, lwork, info),                                   \
           .flops = UNLESS_FAILED(4.0 * n * n * n / 3), .size = n, .a = {n, n},                    \
           .least_lwork = MAX(n, 1))                                                               \
    LAPACK(dgesv, DGESV, (n, nrhs, a, lda, ipiv, c, ldc, info),                                    \
           .flops = 2.0 * n * n * (n / 3.0 + UNLESS_FAILED(nrhs)), .size = n,                      \
           .a = {n, n}, .c = {n, nrhs})

/* The heavy routines that stay on the program's library, and that --stats only times. */
#define WATCHED_ROUTINES(BLAS, LAPACK)                                                             \
    BLAS(sgemm) BLAS(ssyrk) BLAS(cgemm) BLAS(zsyrk) BLAS(zherk) BLAS(dsymm) BLAS(dtrmm)            \
    LAPACK(dgesdd) LAPACK(dgesvd) LAPACK(sgesdd) LAPACK(zgesdd)                                    \
    LAPACK(dgelsd) LAPACK(dgelss) LAPACK(dgelsy) LAPACK(dgels) LAPACK(sgelsd) LAPACK(zgelsd)       \
    LAPACK(dgeqrf) LAPACK(dgeqp3) LAPACK(dorgqr) LAPACK(sgeqrf) LAPACK(sorgqr) LAPACK(zgeqrf)      \
    LAPACK(zungqr) LAPACK(dsyev) LAPACK(dsyevd) LAPACK(dsyevr) LAPACK(dsygvd) LAPACK(ssyevd)       \
    LAPACK(ssyevr) LAPACK(zheevd) LAPACK(zheevr) LAPACK(dgeev) LAPACK(dgees) LAPACK(zgeev)         \
    LAPACK(dgecon) LAPACK(dpocon) LAPACK(dtrtri) LAPACK(dsysv) LAPACK(dsytrf) LAPACK(dsytrs)       \
    LAPACK(dsytri) LAPACK(sgesv) LAPACK(sgetrf) LAPACK(spotrf)                                     \
    LAPACK(zgesv) LAPACK(zgetrf) LAPACK(zgetrs) LAPACK(zgetri) LAPACK(zpotrf)
