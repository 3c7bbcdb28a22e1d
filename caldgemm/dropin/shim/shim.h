/* The shim: the library that `caldgemm run` preloads.
 *
 *   routines.h     the tables of BLAS and LAPACK routines
 *   symbols.c      the wrappers of each routine, under all its names
 *   calls.c        reading a call's arguments, and deciding whether it is offloaded
 *   stats.c        counting the calls of a process and of its workers
 *   summary.c      the text of the statistics
 *   own_blas.c     finding the function that the program would have called
 *   handoff.c      passing calls to the engine's thread, one at a time; fork and exit
 *   interpreter.c  starting the engine in the program's Python, or in one of our own
 *   isolation.c    marking the engine's threads, and keeping them off the program's signals
 *
 * It needs no header of Python's or of a BLAS, so one build serves every program.
 */
#pragma once

#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "routines.h"

#define EXPORT __attribute__((visibility("default")))
#define AT_LOAD __attribute__((constructor)) static void
/* This TLS model never allocates, so signal handlers may read such variables. */
#define PER_THREAD __attribute__((tls_model("initial-exec"))) __thread

typedef void (*Function)(void);

/* CBLAS's codes. */
enum { ROW_MAJOR = 101, COLUMN_MAJOR, NO_TRANS = 111, UPPER = 121, NON_UNIT = 131, LEFT = 141 };

/* The arguments of all the routines, as CBLAS passes them. Sizes have a register's width,
 * since some 64-bit builds of BLAS keep the plain names. */
typedef struct {
    int order, trans_a, trans_b, uplo, diag, side;
    intptr_t m, n, k, nrhs, lda, ldb, ldc;
    double alpha, beta;
    const double *z_alpha, *z_beta; /* complex */
    void *a, *b, *c, *ipiv, *info;
    intptr_t lwork;
    int64_t failure; /* `info`, once the call has returned */
} Arguments;

/* The same, as Fortran passes them. Those that a routine lacks are NULL. */
typedef struct {
    void *trans_a, *trans_b, *uplo, *diag, *side, *m, *n, *k, *nrhs, *lda, *ldb, *ldc;
    void *alpha, *beta, *z_alpha, *z_beta, *a, *b, *c, *ipiv, *work, *lwork, *info;
} References;

typedef struct {
    int64_t rows, columns;
} Shape;

/* What a call means, by its routine's row in routines.h. */
typedef struct {
    double flops;
    int64_t size;
    bool is_complex;
    Shape a, b, c;
    int64_t least_lwork; /* so a workspace query, with its -1, is not a valid call */
} Work;

#define INDEX(name, ...) name##_index,
enum { ROUTINES(INDEX, INDEX) WATCHED_ROUTINES(INDEX, INDEX) ROUTINE_COUNT };

/* What became of a call. summary.c words each, and request.py has the same. */
typedef enum {
    OFFLOADED, OFFLOADED_FROM_PYTHON, NO_GAIN, LEFT_BY_DEVICES, UNSUITABLE, FROM_AN_ENGINE,
    TOO_SMALL, NO_ENGINE, LOADER_HELD, ONLY_WATCHED, HANDED_BACK, OUTCOME_COUNT
} Outcome;

typedef struct {
    _Atomic double calls, flops, device_flops, emulated_flops, seconds;
} Totals;

typedef struct {
    Totals of[ROUTINE_COUNT][OUTCOME_COUNT];
} Ledger;

typedef struct {
    const char *name;
    int index;
    Work (*work)(const Arguments *); /* NULL, like the next two, if it is only watched */
    void (*call_fortran)(Function, const References *);
    void (*call_cblas)(Function, const Arguments *); /* NULL for a routine of LAPACK */
} Routine;

/* A request is a call as the engine gets it. request.py has the same fields. */
typedef struct {
    const char *routine;
    Arguments arguments;
    Work work;
    int integer_bytes;     /* of ipiv and info */
    unsigned long thread;  /* the caller, as Python names threads */
    void *python_call;     /* of NumPy or SciPy, in place of the arguments; else NULL */
    Outcome outcome;       /* the engine's answer */
    double device_share;   /* of the work */
    double emulated_share; /* likewise */
} Request;

/* A symbol is one name of a routine. */
typedef struct {
    const char *name;
    Routine *routine;
    int bits;             /* of its integers, by its name */
    const char *alias_of; /* for a name that only some libraries use for the routine; else NULL */
    struct Binding *_Atomic bindings;
} Symbol;

/* A call has its arguments in one of the two forms, and NULL for the other. */
typedef struct {
    Symbol *symbol;
    const void *caller;
    const References *fortran;
    const Arguments *cblas;
} Call;

/* symbols.c */
extern Routine *const routines[ROUTINE_COUNT];

/* calls.c */
extern PER_THREAD bool in_routine;
extern const Arguments DEFAULT_ARGUMENTS;
void dispatch(const Call *call);
const char *setting(const char *variable);
long long number_setting(const char *variable, long long if_unset);

/* stats.c */
extern pid_t stats_process; /* the one that `caldgemm run --stats` became; 0 without that flag */
double start_timing(void);
void count(const Routine *routine, const Request *request, double start);

/* summary.c */
bool has_calls(const Ledger *ledger);
void summarise(FILE *text, const Ledger *ledger, const char *whose, double seconds);

/* own_blas.c */
Function own_blas(Symbol *symbol, const void *caller);
bool is_the_routine(Symbol *symbol, const void *caller);

/* handoff.c */
bool offload(Request *request);
void fail_to_start(const char *what, const char *cause);

/* interpreter.c */
typedef enum { NO_PYTHON, IDLE_PYTHON, RUNNING_PYTHON } ProgramsPython;
typedef struct {
    void *thread_state; /* NULL unless the thread held the GIL */
    int gil_state;
} Gil;
ProgramsPython programs_python(void);
bool is_python_thread(void);
void import_threading(void);
Gil release_gil(void);
void restore_gil(Gil gil);
void *start_in_programs_python(void *unused);
void *start_in_own_python(void *unused);

/* isolation.c */
extern PER_THREAD bool is_engine_thread;
bool start_engine_thread(pthread_t *thread, void *(*run)(void *));
Function next_definition(const char *name, _Atomic Function *cache);
