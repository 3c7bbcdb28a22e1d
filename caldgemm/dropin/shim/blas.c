/* This file defines the DGEMM symbols, decides which calls are offloaded, and counts them. */
#include "shim.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { ROW_MAJOR = 101, COLUMN_MAJOR, NO_TRANS = 111, TRANS, CONJ_TRANS };

/* One BLAS name may call another, as the reference cblas_dgemm calls dgemm_. */
PER_THREAD bool in_dgemm;

/* Nothing is large until the settings are read. */
static int64_t min_size = INT64_MAX;
static double min_flops;

typedef struct {
    _Atomic double calls, flops, device_flops, emulated_flops, seconds;
} Totals;

static pid_t stats_process; /* the one that `caldgemm run --stats` became; 0 without that flag */
static Totals on_engine, on_own_blas;
static struct rusage children_at_load;

/* Return a copy of the variable, since programs clear and overwrite their environment. */
const char *setting(const char *variable)
{
    const char *value = getenv(variable);
    const char *copy = value ? strdup(value) : NULL;
    return copy ? copy : "";
}

static long long number(const char *variable, long long if_unset)
{
    const char *value = getenv(variable);
    return value ? atoll(value) : if_unset;
}

static void forget_parents_totals(void)
{
    on_engine = on_own_blas = (Totals){0};
}

AT_LOAD read_settings(void)
{
    min_flops = number("CALDGEMM_RUN_MIN_FLOPS", 0);
    min_size = number("CALDGEMM_RUN_MIN_SIZE", INT64_MAX);
    stats_process = number("CALDGEMM_RUN_STATS", 0);
    getrusage(RUSAGE_CHILDREN, &children_at_load);
    pthread_atfork(NULL, NULL, forget_parents_totals);
}

/* Tell a program from a launcher, which makes no calls: its children print the statistics. */
static bool is_the_whole_program(void)
{
    struct rusage children = {0};
    getrusage(RUSAGE_CHILDREN, &children);
    return getpid() == stats_process && !memcmp(&children, &children_at_load, sizeof children);
}

__attribute__((destructor)) static void print_stats(void)
{
    double calls = on_engine.calls + on_own_blas.calls;
    if (stats_process && (calls || is_the_whole_program()))
        dprintf(STDERR_FILENO,
                "caldgemm: offloaded %.0f of %.0f dgemm calls "
                "(%.3g flops in %.3f s; the others %.3g flops in %.3f s)\n",
                on_engine.calls, calls, on_engine.flops, on_engine.seconds, on_own_blas.flops,
                on_own_blas.seconds);
    if (on_engine.flops)
        dprintf(STDERR_FILENO, "caldgemm: devices did %.0f%% of the offloaded flops\n",
                100 * on_engine.device_flops / on_engine.flops);
    if (on_engine.emulated_flops)
        dprintf(STDERR_FILENO, "caldgemm: %.0f%% of the offloaded flops were emulated on INT8\n",
                100 * on_engine.emulated_flops / on_engine.flops);
}

static void add(_Atomic double *total, double amount)
{
    double seen = *total; /* += would need libatomic */
    while (!atomic_compare_exchange_weak(total, &seen, seen + amount))
        continue;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static bool spans(int64_t pitch, int64_t columns)
{
    return pitch >= 1 && pitch >= columns;
}

static bool is_valid(const Product *p)
{
    return p->trans_a >= 0 && p->trans_b >= 0 && p->m >= 0 && p->n >= 0 && p->k >= 0 &&
           spans(p->lda, p->trans_a ? p->m : p->k) && spans(p->ldb, p->trans_b ? p->k : p->n) &&
           spans(p->ldc, p->n);
}

/* A column-major C is the row-major C' = op(B)' op(A)'. */
static Product from_column_major(Product p)
{
    return (Product){p.n, p.m, p.k, p.ldb, p.lda, p.ldc, p.alpha, p.beta,
                     p.b, p.a, p.c, p.trans_b, p.trans_a, 0, 0, 0};
}

/* Return how many elements lie from a matrix's first to its last. */
static double extent(int64_t rows, int64_t columns, int64_t pitch, bool transposed)
{
    if (transposed)
        return extent(columns, rows, pitch, false);
    return rows && columns ? (rows - 1.0) * pitch + columns : 0;
}

static bool is_mapped(const double *matrix, double elements)
{
    uintptr_t offset = (uintptr_t)matrix % getpagesize();
    double bytes = offset + elements * sizeof *matrix;
    return !elements || (bytes < INTPTR_MAX && !msync((char *)matrix - offset, bytes, MS_ASYNC));
}

/* Some BLAS with 64-bit integers keep the plain names. `wide` is the call as they would read it,
 * which for any other caller means the same, or else describes gigabytes that are not there. */
static bool may_mean(const Product *wide, const Product *narrow)
{
    if (!memcmp(wide, narrow, offsetof(Product, alpha)) || !is_valid(wide))
        return false;
    int64_t m = wide->m, n = wide->n, k = wide->alpha != 0 ? wide->k : 0;
    double a = extent(m, k, wide->lda, wide->trans_a), b = extent(k, n, wide->ldb, wide->trans_b);
    double c = extent(m, n, wide->ldc, false);
    return a + b + c > INT32_MAX && is_mapped(wide->a, a) && is_mapped(wide->b, b) &&
           is_mapped(wide->c, c);
}

/* Read 64 bits at an integer that may have 32, unless that could leave its page. */
static int64_t wide_at(const void *integer, int64_t narrow)
{
    if ((uintptr_t)integer % 4096 <= 4096 - sizeof narrow)
        memcpy(&narrow, integer, sizeof narrow);
    return narrow;
}

typedef struct {
    bool is_programs, valid, large, offloaded;
    double flops, device_flops, emulated_flops, start;
} Call;

/* Begin a call, which is then offloaded or passed on before `end`. */
static Call begin(const Product *p)
{
    Call call = {.is_programs = !in_dgemm && !is_engine_thread};
    if (!call.is_programs)
        return call;
    in_dgemm = true;
    call.valid = is_valid(p);
    call.flops = call.valid && p->alpha != 0 ? 2.0 * p->m * p->n * p->k : 0;
    call.start = stats_process ? now() : 0;
    call.large = call.valid && p->m >= min_size && p->n >= min_size && p->k >= min_size &&
                 call.flops >= min_flops;
    return call;
}

static void try_to_offload(Call *call, Product product, Product wide)
{
    int programs_errno = errno;
    call->offloaded = !may_mean(&wide, &product) && offload(&product);
    call->device_flops = product.device_flops;
    call->emulated_flops = product.emulated_flops;
    errno = programs_errno;
}

static void end(Call call)
{
    if (!call.is_programs)
        return;
    in_dgemm = false;
    if (stats_process) {
        Totals *totals = call.offloaded ? &on_engine : &on_own_blas;
        add(&totals->calls, 1);
        add(&totals->flops, call.flops);
        add(&totals->device_flops, call.device_flops);
        add(&totals->emulated_flops, call.emulated_flops);
        add(&totals->seconds, now() - call.start);
    }
}

static int fortran_flag(const char *flag)
{
    return !*flag ? -1 : strchr("Nn", *flag) ? 0 : strchr("TtCc", *flag) ? 1 : -1;
}

static int cblas_flag(int flag)
{
    return flag == NO_TRANS ? 0 : flag == TRANS || flag == CONJ_TRANS ? 1 : -1;
}

static Product in_order(int order, Product p)
{
    if (order != ROW_MAJOR && order != COLUMN_MAJOR)
        p.trans_a = -1;
    return order == ROW_MAJOR ? p : from_column_major(p);
}

#define FORTRAN_PARAMETERS                                                                         \
    const char *trans_a, const char *trans_b, const void *m, const void *n, const void *k,         \
        const double *alpha, const double *a, const void *lda, const double *b, const void *ldb,   \
        const double *beta, double *c, const void *ldc
#define FORTRAN_ARGUMENTS trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc
#define NARROW(x) (bits == 64 ? *(const int64_t *)x : *(const int32_t *)x)
#define WIDE(x) wide_at(x, NARROW(x))
#define FORTRAN_PRODUCT(READ)                                                                      \
    from_column_major((Product){READ(m), READ(n), READ(k), READ(lda), READ(ldb), READ(ldc),        \
        *alpha, *beta, a, b, c, fortran_flag(trans_a), fortran_flag(trans_b), 0, 0, 0})

static void fortran_dgemm(Symbol *symbol, const void *caller, int bits, FORTRAN_PARAMETERS)
{
    /* Fortran passes its strings' lengths last. C callers often omit them, so we supply our own. */
    typedef void (*Dgemm)(FORTRAN_PARAMETERS, size_t, size_t);
    Product product = FORTRAN_PRODUCT(NARROW);
    Call call = begin(&product);
    if (call.large)
        try_to_offload(&call, product, FORTRAN_PRODUCT(WIDE));
    if (call.is_programs && !call.valid)
        in_dgemm = false; /* some programs leave their xerbla by longjmp */
    if (!call.offloaded)
        ((Dgemm)own_blas(symbol, caller))(FORTRAN_ARGUMENTS, 1, 1);
    end(call);
}

#define FORTRAN_DGEMM(name, bits)                                                                  \
    EXPORT void name(FORTRAN_PARAMETERS)                                                           \
    {                                                                                              \
        static Symbol symbol = {#name, NULL, NULL};                                                \
        fortran_dgemm(&symbol, __builtin_return_address(0), bits, FORTRAN_ARGUMENTS);              \
    }

/* MKL's C header has names that any library might give to a function of its own. Such a function
 * gets every register that can hold an argument on x86-64, and returns those for a result. */
typedef struct {
    intptr_t integer;
    double real;
} Result;
#define ANY_PARAMETERS                                                                             \
    FORTRAN_PARAMETERS, void *p14, void *p15, void *p16, double x0, double x1, double x2,          \
        double x3, double x4, double x5, double x6, double x7

#define MKL_DGEMM(name, alias_of, bits)                                                            \
    EXPORT Result name(ANY_PARAMETERS)                                                             \
    {                                                                                              \
        static Symbol symbol = {#name, #alias_of, NULL};                                           \
        const void *caller = __builtin_return_address(0);                                          \
        if (!is_dgemm(&symbol, caller))                                                            \
            return ((Result(*)(ANY_PARAMETERS))own_blas(&symbol, caller))(                         \
                FORTRAN_ARGUMENTS, p14, p15, p16, x0, x1, x2, x3, x4, x5, x6, x7);                 \
        fortran_dgemm(&symbol, caller, bits, FORTRAN_ARGUMENTS);                                   \
        return (Result){0};                                                                        \
    }

/* Sizes pass through at a register's width: some 64-bit builds of BLAS keep the plain names. */
#define CBLAS_PARAMETERS                                                                           \
    int order, int trans_a, int trans_b, intptr_t m, intptr_t n, intptr_t k, double alpha,         \
        const double *a, intptr_t lda, const double *b, intptr_t ldb, double beta, double *c,      \
        intptr_t ldc

#define CBLAS_PRODUCT(Int)                                                                         \
    in_order(order, (Product){(Int)m, (Int)n, (Int)k, (Int)lda, (Int)ldb, (Int)ldc, alpha, beta,   \
        a, b, c, cblas_flag(trans_a), cblas_flag(trans_b), 0, 0, 0})

#define CBLAS_DGEMM(name, Int)                                                                     \
    EXPORT void name(CBLAS_PARAMETERS)                                                             \
    {                                                                                              \
        typedef void (*Dgemm)(CBLAS_PARAMETERS);                                                   \
        static Symbol symbol = {#name, NULL, NULL};                                                \
        Product product = CBLAS_PRODUCT(Int);                                                      \
        Call call = begin(&product);                                                               \
        if (call.large)                                                                            \
            try_to_offload(&call, product, CBLAS_PRODUCT(intptr_t));                               \
        if (!call.offloaded)                                                                       \
            ((Dgemm)own_blas(&symbol, __builtin_return_address(0)))(                               \
                order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);            \
        end(call);                                                                                 \
    }

FORTRAN_DGEMM(dgemm_, 32)
FORTRAN_DGEMM(scipy_dgemm_, 32)
CBLAS_DGEMM(cblas_dgemm, int32_t)
CBLAS_DGEMM(scipy_cblas_dgemm, int32_t)

#if INTPTR_MAX == INT64_MAX
FORTRAN_DGEMM(dgemm_64_, 64)
FORTRAN_DGEMM(scipy_dgemm_64_, 64)
CBLAS_DGEMM(cblas_dgemm_64, int64_t)
CBLAS_DGEMM(cblas_dgemm64_, int64_t)
CBLAS_DGEMM(scipy_cblas_dgemm64_, int64_t)
#endif

#ifdef __x86_64__
MKL_DGEMM(dgemm, dgemm_, 32)
MKL_DGEMM(DGEMM, dgemm_, 32)
MKL_DGEMM(dgemm_64, dgemm_64_, 64)
MKL_DGEMM(DGEMM_64, dgemm_64_, 64)
#endif
