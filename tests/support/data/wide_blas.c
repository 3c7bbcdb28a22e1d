/* A BLAS with 64-bit integers under the plain names and MKL's, for the dot product of two pairs. */
#include <stdint.h>

void dgemm_(const char *ta, const char *tb, const int64_t *m, const int64_t *n, const int64_t *k,
            const double *alpha, const double *a, const int64_t *lda, const double *b,
            const int64_t *ldb, const double *beta, double *c, const int64_t *ldc)
{
    *c = a[0] * b[0] + a[*lda] * b[1];
}

void cblas_dgemm(int order, int ta, int tb, int64_t m, int64_t n, int64_t k, double alpha,
                 const double *a, int64_t lda, const double *b, int64_t ldb, double beta, double *c,
                 int64_t ldc)
{
    *c = a[0] * b[0] + a[lda] * b[1];
}

#define ALIAS(name) __typeof__(dgemm_) name __attribute__((alias("dgemm_")));
ALIAS(dgemm_64_)
#ifdef FOREIGN
double dgemm(int count, double step)
{
    return count * step;
}
#else
ALIAS(dgemm) ALIAS(DGEMM) ALIAS(dgemm_64) ALIAS(DGEMM_64)
#endif
