/* A library that multiplies as it is loaded and unloaded. With HOST, a program that loads one. */
#include <assert.h>
#include <dlfcn.h>
#include <stddef.h>

enum { N = 64 };
void cblas_dgemm(int, int, int, int, int, int, double, const double *, int, const double *, int,
                 double, double *, int);

static void multiply(void)
{
    static double a[N * N] = {3}, c[N * N];
    c[0] = 0;
    cblas_dgemm(101, 111, 111, N, N, N, 1, a, N, a, N, 0, c, N);
    assert(c[0] == 9);
}

#ifdef HOST
/* The library is loaded before the engine has started, and unloaded while it runs. */
int main(int count, char **arguments)
{
    void *library = dlopen(arguments[count - 1], RTLD_NOW);
    assert(library);
    multiply();
    dlclose(library);
    multiply();
}
#else
__attribute__((constructor, destructor)) static void multiply_twice(void)
{
    multiply(), multiply();
}
#endif
