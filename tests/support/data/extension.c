/* A library for Python to load privately, linked to a BLAS of its own. */
#include <pthread.h>

void cblas_dgemm(int, int, int, int, int, int, double, const double *, int, const double *, int,
                 double, double *, int);

double two_times_three(void)
{
    double a = 2, b = 3, c;
    cblas_dgemm(101, 111, 111, 1, 1, 1, 1, &a, 1, &b, 1, 0, &c, 1);
    return c;
}

static void *multiply(void *result)
{
    *(double *)result = two_times_three();
    return NULL;
}

double two_times_three_on_a_thread(void)
{
    double result;
    pthread_t thread;
    pthread_create(&thread, NULL, multiply, &result);
    pthread_join(thread, NULL);
    return result;
}
