/* This file defines the DGEMM symbols, decides which calls are offloaded, and counts them. */
#include "shim.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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
    _Atomic double calls, flops, seconds;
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

static void forget_parents_totals(void)
{
    on_engine = on_own_blas = (Totals){0};
}

AT_LOAD read_settings(void)
{
    const char *size = setting("CALDGEMM_RUN_MIN_SIZE");
    min_flops = atoll(setting("CALDGEMM_RUN_MIN_FLOPS"));
    min_size = *size ? atoll(size) : INT64_MAX;
    stats_process = atoi(setting("CALDGEMM_RUN_STATS"));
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
                     p.b, p.a, p.c, p.trans_b, p.trans_a, p.thread};
}

typedef struct {
    bool is_programs, valid, offloaded;
    double flops, start;
} Call;

/* Offload the product if it qualifies. If not, the caller passes it on before `end`. */
static Call begin(Product p)
{
    Call call = {.is_programs = !in_dgemm && !is_engine_thread};
    if (!call.is_programs)
        return call;
    in_dgemm = true;
    call.valid = is_valid(&p);
    call.flops = call.valid && p.alpha != 0 ? 2.0 * p.m * p.n * p.k : 0;
    call.start = stats_process ? now() : 0;
    bool large = p.m >= min_size && p.n >= min_size && p.k >= min_size && call.flops >= min_flops;
    if (call.valid && large) {
        int programs_errno = errno;
        call.offloaded = offload(&p);
        errno = programs_errno;
    }
    return call;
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

#define FORTRAN_PARAMETERS(Int)                                                                    \
    const char *trans_a, const char *trans_b, const Int *m, const Int *n, const Int *k,            \
        const double *alpha, const double *a, const Int *lda, const double *b, const Int *ldb,     \
        const double *beta, double *c, const Int *ldc

/* Fortran passes its strings' lengths last. C callers often omit them, so we supply our own. */
#define FORTRAN_DGEMM(name, Int)                                                                   \
    EXPORT void name(FORTRAN_PARAMETERS(Int))                                                      \
    {                                                                                              \
        typedef void (*Dgemm)(FORTRAN_PARAMETERS(Int), size_t, size_t);                            \
        static Symbol symbol = {#name, NULL};                                                      \
        Call call = begin(from_column_major((Product){*m, *n, *k, *lda, *ldb, *ldc, *alpha, *beta, \
            a, b, c, fortran_flag(trans_a), fortran_flag(trans_b), 0}));                           \
        if (call.is_programs && !call.valid)                                                       \
            in_dgemm = false; /* some programs leave their xerbla by longjmp */                    \
        if (!call.offloaded)                                                                       \
            ((Dgemm)own_blas(&symbol, __builtin_return_address(0)))(                               \
                trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, 1, 1);             \
        end(call);                                                                                 \
    }

/* Sizes pass through at a register's width: some 64-bit builds of BLAS keep the plain names. */
#define CBLAS_PARAMETERS                                                                           \
    int order, int trans_a, int trans_b, intptr_t m, intptr_t n, intptr_t k, double alpha,         \
        const double *a, intptr_t lda, const double *b, intptr_t ldb, double beta, double *c,      \
        intptr_t ldc

#define CBLAS_DGEMM(name, Int)                                                                     \
    EXPORT void name(CBLAS_PARAMETERS)                                                             \
    {                                                                                              \
        typedef void (*Dgemm)(CBLAS_PARAMETERS);                                                   \
        static Symbol symbol = {#name, NULL};                                                      \
        bool is_known_order = order == ROW_MAJOR || order == COLUMN_MAJOR;                         \
        Product product = {(Int)m, (Int)n, (Int)k, (Int)lda, (Int)ldb, (Int)ldc, alpha, beta,      \
            a, b, c, is_known_order ? cblas_flag(trans_a) : -1, cblas_flag(trans_b), 0};           \
        Call call = begin(order == ROW_MAJOR ? product : from_column_major(product));              \
        if (!call.offloaded)                                                                       \
            ((Dgemm)own_blas(&symbol, __builtin_return_address(0)))(                               \
                order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);            \
        end(call);                                                                                 \
    }

FORTRAN_DGEMM(dgemm_, int32_t)
FORTRAN_DGEMM(scipy_dgemm_, int32_t)
CBLAS_DGEMM(cblas_dgemm, int32_t)
CBLAS_DGEMM(scipy_cblas_dgemm, int32_t)

#if INTPTR_MAX == INT64_MAX
FORTRAN_DGEMM(dgemm_64_, int64_t)
FORTRAN_DGEMM(scipy_dgemm_64_, int64_t)
CBLAS_DGEMM(cblas_dgemm_64, int64_t)
CBLAS_DGEMM(cblas_dgemm64_, int64_t)
CBLAS_DGEMM(scipy_cblas_dgemm64_, int64_t)
#endif
