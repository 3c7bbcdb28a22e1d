/* The table of the routines that the shim takes. symbols.c makes every wrapper from it.
 *
 * A row has a routine's name in both cases, its parameters as in Fortran, and what a call means:
 * its flops, the size that --min-size is compared with, and each matrix's rows and columns as it is
 * stored. Right-hand sides are named c, since they are overwritten. routines.py runs the calls.
 */
#pragma once

#define STORED(trans, rows, columns)                                                               \
    {x->trans == NO_TRANS ? rows : columns, x->trans == NO_TRANS ? columns : rows}
#define TRIANGLE_EDGE (x->side == LEFT ? m : n)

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
           .flops = 1.0 * n * n * nrhs, .size = MIN(n, nrhs), .a = {n, n}, .c = {n, nrhs})         \
    LAPACK(dpotrf, DPOTRF, (uplo, n, a, lda, info),                                                \
           .flops = 1.0 * n * n * n / 3, .size = n, .a = {n, n})                                   \
    LAPACK(dpotrs, DPOTRS, (uplo, n, nrhs, a, lda, c, ldc, info),                                  \
           .flops = 2.0 * n * n * nrhs, .size = MIN(n, nrhs), .a = {n, n}, .c = {n, nrhs})         \
    LAPACK(dpotri, DPOTRI, (uplo, n, a, lda, info),                                                \
           .flops = 2.0 * n * n * n / 3, .size = n, .a = {n, n})                                   \
    LAPACK(dposv, DPOSV, (uplo, n, nrhs, a, lda, c, ldc, info),                                    \
           .flops = 2.0 * n * n * (n / 6.0 + nrhs), .size = n, .a = {n, n}, .c = {n, nrhs})        \
    LAPACK(dgetrf, DGETRF, (m, n, a, lda, ipiv, info),                                             \
           .flops = (MAX(m, n) - MIN(m, n) / 3.0) * MIN(m, n) * MIN(m, n), .size = MIN(m, n),      \
           .a = {m, n})                                                                            \
    LAPACK(dgetrs, DGETRS, (trans_a, n, nrhs, a, lda, ipiv, c, ldc, info),                         \
           .flops = 2.0 * n * n * nrhs, .size = MIN(n, nrhs), .a = {n, n}, .c = {n, nrhs})         \
    LAPACK(dgetri, DGETRI, (n, a, lda, ipiv, work, lwork, info),                                   \
           .flops = 4.0 * n * n * n / 3, .size = n, .a = {n, n}, .least_lwork = MAX(n, 1))         \
    LAPACK(dgesv, DGESV, (n, nrhs, a, lda, ipiv, c, ldc, info),                                    \
           .flops = 2.0 * n * n * (n / 3.0 + nrhs), .size = n, .a = {n, n}, .c = {n, nrhs})
