/* Each routine of routines.h under all its names. calls.c does their work. */
#include "shim.h"

#include <sys/param.h>

/* EACH(F, (a, b, ...)) is F(a), F(b), ... for up to 13 names. */
#define EACH(F, names) EACH_OF(F, LIST names)
#define LIST(...) __VA_ARGS__
#define EACH_OF(F, ...) PICK(__VA_ARGS__, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1)(F, __VA_ARGS__)
#define PICK(a, b, c, d, e, f, g, h, i, j, k, l, m, count, ...) EACH_##count
#define EACH_1(F, x) F(x)
#define EACH_2(F, x, ...) F(x), EACH_1(F, __VA_ARGS__)
#define EACH_3(F, x, ...) F(x), EACH_2(F, __VA_ARGS__)
#define EACH_4(F, x, ...) F(x), EACH_3(F, __VA_ARGS__)
#define EACH_5(F, x, ...) F(x), EACH_4(F, __VA_ARGS__)
#define EACH_6(F, x, ...) F(x), EACH_5(F, __VA_ARGS__)
#define EACH_7(F, x, ...) F(x), EACH_6(F, __VA_ARGS__)
#define EACH_8(F, x, ...) F(x), EACH_7(F, __VA_ARGS__)
#define EACH_9(F, x, ...) F(x), EACH_8(F, __VA_ARGS__)
#define EACH_10(F, x, ...) F(x), EACH_9(F, __VA_ARGS__)
#define EACH_11(F, x, ...) F(x), EACH_10(F, __VA_ARGS__)
#define EACH_12(F, x, ...) F(x), EACH_11(F, __VA_ARGS__)
#define EACH_13(F, x, ...) F(x), EACH_12(F, __VA_ARGS__)

#define BY_REFERENCE(name) void *name
#define BY_VALUE(name) __typeof__(((Arguments *)0)->name) name
#define INITIALISER(name) .name = name
#define ASSIGNMENT(name) given.name = name
#define MEMBER(name) x->name
#define CALLER __builtin_return_address(0)

/* Fortran passes its strings' lengths last. C callers often omit them, so we supply our own. */
#define ROUTINE(name, cblas, parameters, ...)                                                      \
    static Work name##_work(const Arguments *x)                                                    \
    {                                                                                              \
        __attribute__((unused)) int64_t m = x->m, n = x->n, k = x->k, nrhs = x->nrhs;              \
        return (Work){__VA_ARGS__};                                                                \
    }                                                                                              \
    static void name##_fortran(Function own, const References *x)                                  \
    {                                                                                              \
        typedef void (*Own)(EACH(BY_REFERENCE, parameters), size_t, size_t, size_t, size_t);       \
        ((Own)own)(EACH(MEMBER, parameters), 1, 1, 1, 1);                                          \
    }                                                                                              \
    static Routine name##_routine = {#name, name##_index, name##_work, name##_fortran, cblas};

/* A LAPACK that f2c translated returns 0, and so does OpenBLAS. Some callers check that. */
#define FORTRAN(name, routine, bits, parameters)                                                   \
    EXPORT int name(EACH(BY_REFERENCE, parameters))                                                \
    {                                                                                              \
        static Symbol symbol = {#name, &routine##_routine, bits, NULL, NULL};                      \
        dispatch(&(Call){&symbol, CALLER, &(References){EACH(INITIALISER, parameters)}, NULL});    \
        return 0;                                                                                  \
    }

#define CBLAS(name, routine, bits, parameters)                                                     \
    EXPORT void name(int order, EACH(BY_VALUE, parameters))                                        \
    {                                                                                              \
        static Symbol symbol = {#name, &routine##_routine, bits, NULL, NULL};                      \
        Arguments given = DEFAULT_ARGUMENTS;                                                       \
        given.order = order, EACH(ASSIGNMENT, parameters);                                         \
        dispatch(&(Call){&symbol, CALLER, NULL, &given});                                          \
    }

/* MKL's C header has names that any library might give to a function of its own. Such a function
 * gets every register that can hold an argument on x86-64, and returns those for a result. */
typedef struct {
    intptr_t integer;
    double real;
} Result;
#define MORE_POINTERS (p0, p1, p2, p3, p4, p5, p6, p7, p8, p9, p10)
#define REALS (x0, x1, x2, x3, x4, x5, x6, x7)
#define REAL(name) double name

#define MKL(name, routine, bits, parameters, alias_of)                                             \
    EXPORT Result name(EACH(BY_REFERENCE, parameters), EACH(BY_REFERENCE, MORE_POINTERS),          \
                       EACH(REAL, REALS))                                                          \
    {                                                                                              \
        static Symbol symbol = {#name, &routine##_routine, bits, #alias_of, NULL};                 \
        if (!is_the_routine(&symbol, CALLER))                                                      \
            return ((__typeof__(&name))own_blas(&symbol, CALLER))(                                 \
                LIST parameters, EACH(LIST, MORE_POINTERS), EACH(LIST, REALS));                    \
        dispatch(&(Call){&symbol, CALLER, &(References){EACH(INITIALISER, parameters)}, NULL});    \
        return (Result){0};                                                                        \
    }

#if INTPTR_MAX == INT64_MAX
#define IF_64_BIT(...) __VA_ARGS__
#else
#define IF_64_BIT(...)
#endif
#ifdef __x86_64__
#define IF_X86_64(...) __VA_ARGS__
#else
#define IF_X86_64(...)
#endif

#define FORTRAN_NAMES(name, NAME, parameters)                                                      \
    FORTRAN(name##_, name, 32, parameters)                                                         \
    FORTRAN(scipy_##name##_, name, 32, parameters)                                                 \
    IF_64_BIT(FORTRAN(name##_64_, name, 64, parameters)                                            \
              FORTRAN(scipy_##name##_64_, name, 64, parameters))                                   \
    IF_X86_64(MKL(name, name, 32, parameters, name##_)                                             \
              MKL(NAME, name, 32, parameters, name##_)                                             \
              MKL(name##_64, name, 64, parameters, name##_64_)                                     \
              MKL(NAME##_64, name, 64, parameters, name##_64_))

#define CBLAS_NAMES(name, parameters)                                                              \
    CBLAS(cblas_##name, name, 32, parameters)                                                      \
    CBLAS(scipy_cblas_##name, name, 32, parameters)                                                \
    IF_64_BIT(CBLAS(cblas_##name##_64, name, 64, parameters)                                       \
              CBLAS(cblas_##name##64_, name, 64, parameters)                                       \
              CBLAS(scipy_cblas_##name##64_, name, 64, parameters))

#define BLAS(name, NAME, parameters, ...)                                                          \
    static void name##_cblas(Function own, const Arguments *x)                                     \
    {                                                                                              \
        ((void (*)(int, EACH(BY_VALUE, parameters)))own)(x->order, EACH(MEMBER, parameters));      \
    }                                                                                              \
    ROUTINE(name, name##_cblas, parameters, __VA_ARGS__)                                           \
    FORTRAN_NAMES(name, NAME, parameters)                                                          \
    CBLAS_NAMES(name, parameters)

#define LAPACK(name, NAME, parameters, ...)                                                        \
    ROUTINE(name, NULL, parameters, __VA_ARGS__)                                                   \
    FORTRAN_NAMES(name, NAME, parameters)

ROUTINES(BLAS, LAPACK)

/* --- Routines that are only timed --- */

/* A program may test whether a name exists, so these are exported only for the statistics. */
#ifdef WITH_STATS

/* Whatever its parameters are, a routine gets as many words as the longest has, which is zheevr
 * with its strings' lengths, and the registers of CBLAS's alpha and beta. */
#define LOW_WORDS (w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11, w12)
#define HIGH_WORDS (w13, w14, w15, w16, w17, w18, w19, w20, w21, w22, w23, w24, w25)
#define ANY_PARAMETERS                                                                             \
    EACH(BY_REFERENCE, LOW_WORDS), EACH(BY_REFERENCE, HIGH_WORDS), double x0, double x1
#define ANY_ARGUMENTS EACH(SAME, LOW_WORDS), EACH(SAME, HIGH_WORDS), x0, x1
#define SAME(name) name

static PER_THREAD const Routine *watched; /* which may call itself by another name */

__attribute__((noinline)) static int watch(Symbol *symbol, const void *caller, ANY_PARAMETERS)
{
    int (*own)(ANY_PARAMETERS) = (__typeof__(own))own_blas(symbol, caller);
    const Routine *outer = watched;
    if (!stats_process || is_engine_thread || outer == symbol->routine)
        return own(ANY_ARGUMENTS);
    watched = symbol->routine;
    double start = start_timing();
    int result = own(ANY_ARGUMENTS);
    count(symbol->routine, &(Request){.outcome = ONLY_WATCHED}, start);
    watched = outer;
    return result;
}

#define WATCHED(name, routine)                                                                     \
    EXPORT int name(ANY_PARAMETERS)                                                                \
    {                                                                                              \
        static Symbol symbol = {#name, &routine##_routine, 0, NULL, NULL};                         \
        return watch(&symbol, CALLER, ANY_ARGUMENTS);                                              \
    }
#else
#define WATCHED(name, routine)
#endif

#define WATCHED_LAPACK(routine)                                                                    \
    static Routine routine##_routine = {.name = #routine, .index = routine##_index};               \
    WATCHED(routine##_, routine) WATCHED(routine##_64_, routine)                                   \
    WATCHED(scipy_##routine##_, routine) WATCHED(scipy_##routine##_64_, routine)

#define WATCHED_BLAS(routine)                                                                      \
    WATCHED_LAPACK(routine)                                                                        \
    WATCHED(cblas_##routine, routine) WATCHED(cblas_##routine##64_, routine)                       \
    WATCHED(scipy_cblas_##routine, routine) WATCHED(scipy_cblas_##routine##64_, routine)

WATCHED_ROUTINES(WATCHED_BLAS, WATCHED_LAPACK)

#define ADDRESS(name, ...) &name##_routine,
Routine *const routines[] = {ROUTINES(ADDRESS, ADDRESS) WATCHED_ROUTINES(ADDRESS, ADDRESS)};
