/* A program's own BLAS. It counts its calls, and adds BIAS to every element to sign its work. */
#ifndef BIAS
#define BIAS 0
#endif

_Atomic int blas_calls, blas_errors;

void dgemm_(const char *ta, const char *tb, const int *m, const int *n, const int *k,
            const double *alpha, const double *a, const int *lda, const double *b, const int *ldb,
            const double *beta, double *c, const int *ldc)
{
    blas_calls++;
    if (*ldc < *m || *m < 0 || (*ta != 'N' && *ta != 'T')) {
        blas_errors++;
        return;
    }
    for (int j = 0; j < *n; j++)
        for (int i = 0; i < *m; i++) {
            double sum = 0, *out = &c[i + j * *ldc];
            for (int l = 0; *alpha && l < *k; l++)
                sum += a[*ta == 'N' ? i + l * *lda : l + i * *lda] *
                       b[*tb == 'N' ? l + j * *ldb : j + l * *ldb];
            *out = *alpha * sum + (*beta ? *beta * *out : 0) + BIAS;
        }
}

/* Row-major only. Like netlib's, it calls dgemm_ through the dynamic linker. */
void cblas_dgemm(int order, int ta, int tb, int m, int n, int k, double alpha, const double *a,
                 int lda, const double *b, int ldb, double beta, double *c, int ldc)
{
    (void)order;
    dgemm_(tb == 111 ? "N" : "T", ta == 111 ? "N" : "T", &n, &m, &k, &alpha, b, &ldb, a, &lda,
           &beta, c, &ldc);
}
