/* Reading a call's arguments, and sending it to the engine or to the program's library. */
#include "shim.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* One name of a routine may call another, as the reference cblas_dgemm calls dgemm_. */
PER_THREAD bool in_routine;

/* A routine that lacks an argument gets this valid value for it. */
const Arguments DEFAULT_ARGUMENTS = {
    .order = COLUMN_MAJOR, .trans_a = NO_TRANS, .trans_b = NO_TRANS, .uplo = UPPER,
    .diag = NON_UNIT, .side = LEFT, .lda = 1, .ldb = 1, .ldc = 1, .alpha = 1,
};

/* Nothing is large until the settings are read. */
static int64_t min_size = INT64_MAX;
static double min_flops;

/* Return a copy of the variable, since programs clear and overwrite their environment. */
const char *setting(const char *variable)
{
    const char *value = getenv(variable);
    const char *copy = value ? strdup(value) : NULL;
    return copy ? copy : "";
}

long long number_setting(const char *variable, long long if_unset)
{
    const char *value = getenv(variable);
    return value ? atoll(value) : if_unset;
}

AT_LOAD read_settings(void)
{
    min_flops = number_setting("CALDGEMM_RUN_MIN_FLOPS", 0);
    min_size = number_setting("CALDGEMM_RUN_MIN_SIZE", INT64_MAX);
}

/* --- What a call means --- */

static bool is_one_of(int code, int first, int count)
{
    return first <= code && code < first + count;
}

/* Return a matrix's shape with the direction that lies together in memory last. */
static Shape as_row_major(const Arguments *x, Shape shape)
{
    return x->order == ROW_MAJOR ? shape : (Shape){shape.columns, shape.rows};
}

static bool fits(const Arguments *x, Shape shape, int64_t pitch)
{
    shape = as_row_major(x, shape);
    return shape.rows >= 0 && shape.columns >= 0 && pitch >= 1 && pitch >= shape.columns;
}

static bool is_valid(const Arguments *x, const Work *work)
{
    return is_one_of(x->order, ROW_MAJOR, 2) && is_one_of(x->trans_a, NO_TRANS, 3) &&
           is_one_of(x->trans_b, NO_TRANS, 3) && is_one_of(x->uplo, UPPER, 2) &&
           is_one_of(x->diag, NON_UNIT, 2) && is_one_of(x->side, LEFT, 2) &&
           fits(x, work->a, x->lda) && fits(x, work->b, x->ldb) && fits(x, work->c, x->ldc) &&
           x->lwork >= work->least_lwork;
}

/* With an alpha of 0, BLAS only scales C, and A and B need not exist. */
static bool only_scales(const Arguments *x)
{
    return x->z_alpha ? x->z_alpha[0] == 0 && x->z_alpha[1] == 0 : x->alpha == 0;
}

static bool is_large(const Work *work)
{
    return work->flops > 0 && work->flops >= min_flops && work->size >= min_size;
}

/* --- Libraries that have 64-bit integers under the plain names --- */

/* Return how many doubles lie from a matrix's first to its last. */
static double extent(const Arguments *x, const Work *work, Shape shape, int64_t pitch)
{
    shape = as_row_major(x, shape);
    double elements = shape.rows && shape.columns ? (shape.rows - 1.0) * pitch + shape.columns : 0;
    return work->is_complex ? 2 * elements : elements;
}

static bool is_mapped(const double *matrix, double doubles)
{
    uintptr_t offset = (uintptr_t)matrix % getpagesize();
    double bytes = offset + doubles * sizeof *matrix;
    return !doubles ||
           (bytes < (double)INTPTR_MAX && !msync((char *)matrix - offset, bytes, MS_ASYNC));
}

/* `wide` is the call as such a library would read it. For any other caller it means the same as
 * `narrow`, or else it describes gigabytes that are not there. */
static bool may_mean(const Routine *routine, const Arguments *wide, const Arguments *narrow)
{
    Work work = routine->work(wide);
    if (!memcmp(wide, narrow, offsetof(Arguments, alpha)) || !is_valid(wide, &work))
        return false;
    double a = extent(wide, &work, work.a, wide->lda);
    double b = extent(wide, &work, work.b, wide->ldb);
    double c = extent(wide, &work, work.c, wide->ldc);
    return a + b + c > INT32_MAX && is_mapped(wide->a, a) && is_mapped(wide->b, b) &&
           is_mapped(wide->c, c);
}

/* Return the width of the integers that LAPACK writes, from the `info` of a call with no work. */
static int lapack_integer_bytes(const Call *call)
{
    Symbol *symbol = call->symbol;
    if (symbol->bits == 64 || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__)
        return symbol->bits / 8;
    int64_t zero = 0, one = 1, info = -1;
    References empty = *call->fortran;
    empty.m = empty.n = empty.nrhs = &zero;
    empty.lda = empty.ldc = empty.lwork = &one;
    empty.info = &info;
    symbol->routine->call_fortran(own_blas(symbol, call->caller), &empty);
    return info == 0 ? 8 : 4;
}

/* --- Reading the arguments --- */

/* Return CBLAS's code for a letter, or 0 for a letter that BLAS does not know. */
static int code_at(const char *letter, const char *choices, int first)
{
    if (!letter)
        return first;
    for (int i = 0; choices[i]; i++)
        if ((*letter | ('a' ^ 'A')) == choices[i])
            return first + i;
    return 0;
}

/* With `widen`, read 64 bits at an integer that may have 32, unless that could leave its page. */
static int64_t integer_at(const void *integer, int64_t absent, int bits, bool widen)
{
    int64_t value;
    if (!integer)
        return absent;
    if (bits == 32 && !(widen && (uintptr_t)integer % 4096 <= 4096 - sizeof value))
        return *(const int32_t *)integer;
    memcpy(&value, integer, sizeof value);
    return value;
}

static inline Arguments dereferenced(const References *x, int bits, bool widen)
{
#define INTEGER(name) .name = integer_at(x->name, DEFAULT_ARGUMENTS.name, bits, widen)
#define CODE(name, choices) .name = code_at(x->name, choices, DEFAULT_ARGUMENTS.name)
#define REAL(name) .name = x->name ? *(const double *)x->name : DEFAULT_ARGUMENTS.name
    return (Arguments){
        .order = COLUMN_MAJOR, CODE(trans_a, "ntc"), CODE(trans_b, "ntc"), CODE(uplo, "ul"),
        CODE(diag, "nu"), CODE(side, "lr"), INTEGER(m), INTEGER(n), INTEGER(k), INTEGER(nrhs),
        INTEGER(lda), INTEGER(ldb), INTEGER(ldc), REAL(alpha), REAL(beta), .z_alpha = x->z_alpha,
        .z_beta = x->z_beta, .a = x->a, .b = x->b, .c = x->c, .ipiv = x->ipiv, .info = x->info,
        .lwork = integer_at(x->lwork, 0, bits, false),
    };
}

static inline Arguments arguments_of(const Call *call, bool widen)
{
    if (call->fortran)
        return dereferenced(call->fortran, call->symbol->bits, widen);
    Arguments x = *call->cblas;
    if (call->symbol->bits == 32 && !widen) {
        x.m = (int32_t)x.m, x.n = (int32_t)x.n, x.k = (int32_t)x.k;
        x.lda = (int32_t)x.lda, x.ldb = (int32_t)x.ldb, x.ldc = (int32_t)x.ldc;
    }
    return x;
}

/* --- The course of a call --- */

static void pass_on(const Call *call)
{
    Function own = own_blas(call->symbol, call->caller);
    if (call->fortran)
        call->symbol->routine->call_fortran(own, call->fortran);
    else
        call->symbol->routine->call_cblas(own, call->cblas);
}

/* LAPACK leaves its best lwork in work(1), which only the program's library knows. */
static void query_workspace(const Call *call)
{
    int64_t lwork = -1, info;
    References query = *call->fortran;
    query.lwork = &lwork, query.info = &info;
    call->symbol->routine->call_fortran(own_blas(call->symbol, call->caller), &query);
}

static bool try_to_offload(const Call *call, Request *request)
{
    int programs_errno = errno;
    Arguments wide = arguments_of(call, true);
    request->integer_bytes = wide.info ? lapack_integer_bytes(call) : 0;
    bool done = !may_mean(call->symbol->routine, &wide, &request->arguments) && offload(request);
    if (done && request->work.least_lwork)
        query_workspace(call);
    errno = programs_errno;
    return done;
}

void dispatch(const Call *call)
{
    if (in_routine || is_engine_thread) {
        pass_on(call);
        return;
    }
    in_routine = true;
    double start = start_timing();
    Routine *routine = call->symbol->routine;
    Request request; /* an initialiser would cost every small call the time to clear it */
    request.routine = routine->name;
    request.arguments = arguments_of(call, false);
    request.work = routine->work(&request.arguments);
    request.python_call = NULL;
    request.device_share = request.emulated_share = 0;
    bool valid = is_valid(&request.arguments, &request.work);
    if (!valid || only_scales(&request.arguments))
        request.work.flops = 0;

    request.outcome = valid && !is_large(&request.work) ? TOO_SMALL : UNSUITABLE;
    bool done = is_large(&request.work) && try_to_offload(call, &request);
    /* A LAPACK's own products may yet be offloaded, and some programs leave xerbla by longjmp. */
    if (!routine->call_cblas || (call->fortran && !valid))
        in_routine = false;
    if (!done)
        pass_on(call);
    in_routine = false;
    if (!stats_process)
        return;
    request.arguments.failure = integer_at(request.arguments.info, 0, call->symbol->bits, false);
    if (valid && request.arguments.failure > 0)
        request.work = routine->work(&request.arguments);
    count(routine, &request, start);
}

/* --- Calls of NumPy and SciPy, from stand_ins.py --- */

/* Return an order below which no solver's call is worth asking about. */
EXPORT double caldgemm_least_order(void)
{
    return fmax(min_size, cbrt(min_flops / 3));
}

/* Return whether the engine has answered a call, which is judged and counted as this routine's.
 * If not, only its time so far counts, and the call itself does when it reaches LAPACK. */
EXPORT bool caldgemm_offer(void *python_call, const char *name, intptr_t m, intptr_t n,
                           intptr_t nrhs)
{
    Routine *const *routine = routines;
    while (strcmp((*routine)->name, name))
        routine++;
    double start = start_timing();
    Request request = {name, {.m = m, .n = n, .nrhs = nrhs}, .python_call = python_call};
    request.work = (*routine)->work(&request.arguments);
    if (is_engine_thread || !is_large(&request.work))
        return false;
    bool done = offload(&request);
    if (!done)
        request.outcome = HANDED_BACK;
    if (stats_process)
        count(*routine, &request, start);
    return done;
}
