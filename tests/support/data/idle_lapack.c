/* A BLAS and LAPACK, with MKL's names too, that compute nothing. INTEGER is the type of `info`. */
#include <stdint.h>

#define ALIAS(name, of) __typeof__(of) name __attribute__((alias(#of)));
#define NAMES(name, NAME)                                                                          \
    ALIAS(scipy_##name##_, name##_) ALIAS(name##_64_, name##_) ALIAS(name, name##_)                \
    ALIAS(NAME, name##_) ALIAS(name##_64, name##_) ALIAS(NAME##_64, name##_)
#define BLAS(name, NAME) void name##_(void) {} NAMES(name, NAME)
#define LAPACK(name, NAME, ...)                                                                    \
    void name##_(__VA_ARGS__, INTEGER *info) { *info = 0; } NAMES(name, NAME)

typedef void *P;
BLAS(dgemm, DGEMM)
BLAS(zgemm, ZGEMM)
BLAS(dsyrk, DSYRK)
BLAS(dtrsm, DTRSM)
LAPACK(dtrtrs, DTRTRS, P uplo, P trans, P diag, P n, P nrhs, P a, P lda, P b, P ldb)
LAPACK(dpotrf, DPOTRF, P uplo, P n, P a, P lda)
LAPACK(dpotrs, DPOTRS, P uplo, P n, P nrhs, P a, P lda, P b, P ldb)
LAPACK(dpotri, DPOTRI, P uplo, P n, P a, P lda)
LAPACK(dposv, DPOSV, P uplo, P n, P nrhs, P a, P lda, P b, P ldb)
LAPACK(dgetrf, DGETRF, P m, P n, P a, P lda, P ipiv)
LAPACK(dgetrs, DGETRS, P trans, P n, P nrhs, P a, P lda, P ipiv, P b, P ldb)
LAPACK(dgetri, DGETRI, P n, P a, P lda, P ipiv, P work, P lwork)
LAPACK(dgesv, DGESV, P n, P nrhs, P a, P lda, P ipiv, P b, P ldb)
