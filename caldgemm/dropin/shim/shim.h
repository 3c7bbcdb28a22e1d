/* The shim is the library that `caldgemm run` preloads.
 *
 *   blas.c         the DGEMM symbols: which calls are offloaded, and the statistics
 *   own_blas.c     finding the function that the program would have called
 *   handoff.c      passing products to the engine's thread, one at a time; fork and exit
 *   interpreter.c  starting the engine in the program's Python, or in one of our own
 *   isolation.c    marking the engine's threads, and keeping them off the program's signals
 *
 * It needs no header of Python's or of a BLAS, so one build serves every program.
 */
#pragma once

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define AT_LOAD __attribute__((constructor)) static void
/* This TLS model never allocates, so signal handlers may read such variables. */
#define PER_THREAD __attribute__((tls_model("initial-exec"))) __thread

typedef void (*Function)(void);

/* A product is C = alpha op(A) op(B) + beta C, row-major. offload.py has the same fields. */
typedef struct {
    int64_t m, n, k, lda, ldb, ldc;
    double alpha, beta;
    const double *a, *b;
    double *c;
    int trans_a, trans_b; /* 0 or 1; -1 for a flag that BLAS does not know */
    unsigned long thread; /* the caller, as Python names threads */
    double device_flops;  /* the engine's answer: how much of the product its devices computed */
    double emulated_flops; /* and how much of that they emulated */
} Product;

/* blas.c */
extern PER_THREAD bool in_dgemm;
const char *setting(const char *variable);

/* own_blas.c */
typedef struct {
    const char *name;
    const char *alias_of; /* for a name that only some libraries use for DGEMM; else NULL */
    struct Binding *_Atomic bindings;
} Symbol;
Function own_blas(Symbol *symbol, const void *caller);
bool is_dgemm(Symbol *symbol, const void *caller);

/* handoff.c */
bool offload(Product *product);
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
bool start_engine_thread(void *(*run)(void *));
Function next_definition(const char *name, _Atomic Function *cache);
