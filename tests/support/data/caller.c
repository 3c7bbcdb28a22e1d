/* A C program that knows nothing of caldgemm. Its arguments name scenes; a failed check aborts. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fenv.h>
#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

void dgemm_(const char *, const char *, const int *, const int *, const int *, const double *,
            const double *, const int *, const double *, const int *, const double *, double *,
            const int *);
void cblas_dgemm(int, int, int, int, int, int, double, const double *, int, const double *, int,
                 double, double *, int);
extern _Atomic int blas_calls, blas_errors;

static double *filled(int count, double value)
{
    double *values = malloc(count * sizeof *values);
    while (count--)
        values[count] = value;
    return values;
}

/* C = A B + 2 C on a window whose margin must survive. */
static void product(int m, int n, int k, double value)
{
    double *a = filled(m * k, value), *b = filled(k * n, 1), *c = filled(m * (n + 1), -7);
    cblas_dgemm(101, 111, 112, m, n, k, 1, a, k, b, k, 2, c, n + 1);
    for (int i = 0; i < m * (n + 1); i++)
        assert(c[i] == (i % (n + 1) == n ? -7 : k * value - 14));
    free(a), free(b), free(c);
}

static void large(void)
{
    product(64, 65, 66, 1);
}

static void ones(void)
{
    product(512, 512, 512, 1);
}

static void small(void)
{
    product(63, 64, 64, 1), product(64, 63, 64, 1), product(64, 64, 63, 1);
}

static void bad_arguments(void)
{
    int size = 64, too_short = 63, negative = -1;
    double one = 1, *a = filled(64 * 64, 1), *c = filled(64 * 64, 5);
    dgemm_("N", "N", &size, &size, &size, &one, a, &size, a, &size, &one, c, &too_short);
    dgemm_("X", "N", &size, &size, &size, &one, a, &size, a, &size, &one, c, &size);
    dgemm_("N", "N", &negative, &size, &size, &one, a, &size, a, &size, &one, c, &size);
    cblas_dgemm(101, 111, 111, size, size, size, 1, a, size, a, size, 1, c, too_short);
    assert(blas_errors == 4 && c[0] == 5);
}

static void no_python(void)
{
    assert(!dlsym(RTLD_DEFAULT, "Py_IsInitialized") && !dlsym(RTLD_DEFAULT, "clGetPlatformIDs"));
}

/* Each variable ends with a NUL, and so does the list. */
static void environment(void)
{
    for (char **variable = environ; *variable; variable++)
        printf("%s%c", *variable, 0);
    putchar(0);
}

static void unread_operands(void)
{
    double *a = filled(64 * 64, 1), *c = filled(64 * 64, NAN);
    cblas_dgemm(101, 111, 111, 64, 64, 64, 1, a, 64, a, 64, 0, c, 64);
    cblas_dgemm(101, 111, 111, 64, 64, 64, 0, NULL, 64, NULL, 64, 3, c, 64);
    assert(c[0] == 192 && c[64 * 64 - 1] == 192);
}

static void *ten_products(void *value)
{
    for (int i = 0; i < 10; i++)
        product(64, 64, 64, (long)value), product(8, 8, 8, (long)value);
    return NULL;
}

static void threads(void)
{
    pthread_t crew[8];
    for (long t = 0; t < 8; t++)
        pthread_create(&crew[t], NULL, ten_products, (void *)t);
    for (int t = 0; t < 8; t++)
        pthread_join(crew[t], NULL);
}

static void *multiply_for_ever(void *unused)
{
    for (;;)
        product(200, 200, 200, 1);
    return unused;
}

static void busy_thread(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, multiply_for_ever, NULL);
    usleep(50000);
}

static void forked(void)
{
    int status;
    if (fork() == 0) {
        alarm(60);
        large(), large();
        exit(0);
    }
    assert(wait(&status) > 0 && status == 0);
}

static void exit_with_nine(int number)
{
    (void)number;
    exit(9);
}

/* Start the engine, and check that it changed nothing that belongs to the program. */
static void undisturbed(void)
{
    struct sigaction before[NSIG] = {0}, after[NSIG] = {0};
    signal(SIGTERM, exit_with_nine);
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &before[number]);
    double *huge = filled(64 * 64, 1e200), *c = filled(64 * 64, 0);
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
    errno = EDOM;
    cblas_dgemm(101, 111, 111, 64, 64, 64, 1, huge, 64, huge, 64, 0, c, 64);
    assert(errno == EDOM && fedisableexcept(FE_ALL_EXCEPT) != 0 && c[0] == INFINITY);
    assert(!strcmp(setlocale(LC_ALL, NULL), "C"));
    for (int number = 1; number < NSIG; number++) {
        sigaction(number, NULL, &after[number]);
        assert(after[number].sa_handler == before[number].sa_handler);
    }

    /* If a thread of the engine's took this signal, it would end the process. */
    sigset_t awaited;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGUSR1);
    assert(!pthread_sigmask(SIG_BLOCK, &awaited, NULL) && !kill(getpid(), SIGUSR1));
    usleep(50000);
    assert(sigwaitinfo(&awaited, NULL) == SIGUSR1);
}

static void exit_from_handler(void)
{
    signal(SIGALRM, exit_with_nine);
    ualarm(100000, 0);
    multiply_for_ever(NULL);
}

static void interrupt(void)
{
    signal(SIGINT, SIG_DFL);
    large();
    raise(SIGINT);
}

static void large_at_exit(void)
{
    atexit(large);
}

int main(int count, char **arguments)
{
#define SCENE(name) {#name, name}
    static const struct {
        const char *name;
        void (*play)(void);
    } scenes[] = {SCENE(large), SCENE(ones), SCENE(small), SCENE(bad_arguments), SCENE(no_python),
                  SCENE(unread_operands), SCENE(threads), SCENE(busy_thread), SCENE(forked),
                  SCENE(undisturbed), SCENE(exit_from_handler), SCENE(interrupt),
                  SCENE(large_at_exit), SCENE(environment), {NULL, NULL}};
    for (int i = 1; i < count; i++) {
        int scene = 0;
        while (strcmp(scenes[scene].name, arguments[i]))
            scene++;
        scenes[scene].play();
    }
    printf("own BLAS calls: %d\n", blas_calls);
    return 7;
}
