/* Telling the engine's threads from the program's, and keeping them off its signals.
 *
 * All of the engine runs on one thread of ours and on the threads that descend from it: Python's,
 * the drivers' and those of BLAS. They inherit a mark, which sends their own BLAS and LAPACK calls
 * straight on, and a mask, which leaves every signal to the program's threads.
 */
#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

PER_THREAD bool is_engine_thread;

typedef struct {
    void *(*run)(void *);
    void *argument;
} Start;

Function next_definition(const char *name, _Atomic Function *cache)
{
    if (!*cache)
        *cache = (Function)dlsym(RTLD_NEXT, name);
    return *cache;
}

static _Atomic Function next_pthread_create, next_sigaction, next_signal;
#define LIBC(name) ((__typeof__(&name))next_definition(#name, &next_##name))

/* LeakSanitizer defines this. What Python and the drivers keep is no leak of the program's. */
EXPORT __attribute__((weak)) void __lsan_disable(void);

/* Our threads begin at the first definition, since a sanitizer must know of every thread. */
static __typeof__(&pthread_create) first_pthread_create;

/* Callable from a signal handler or while a library loads, where dlsym may not. */
AT_LOAD find_libc(void)
{
    (void)LIBC(sigaction);
    (void)LIBC(signal);
    (void)LIBC(pthread_create);
    first_pthread_create = dlsym(RTLD_DEFAULT, "pthread_create");
}

static void *run_marked(void *data)
{
    Start start = *(Start *)data;
    free(data);
    is_engine_thread = true;
    fesetenv(FE_DFL_ENV); /* the program may trap on NaN, or round another way */
    if (__lsan_disable)
        __lsan_disable();
    return start.run(start.argument);
}

static int create_marked(pthread_t *thread, const pthread_attr_t *attributes, Start start)
{
    Start *kept = malloc(sizeof *kept);
    if (!kept)
        return EAGAIN;
    *kept = start;
    int error = LIBC(pthread_create)(thread, attributes, run_marked, kept);
    if (error)
        free(kept);
    return error;
}

static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS, SIGTRAP};

bool start_engine_thread(pthread_t *thread, void *(*run)(void *))
{
    sigset_t blocked, programs;
    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
        sigdelset(&blocked, faults[i]);

    pthread_sigmask(SIG_SETMASK, &blocked, &programs);
    is_engine_thread = true;
    bool started = !first_pthread_create(thread, NULL, run, NULL);
    is_engine_thread = false;
    pthread_sigmask(SIG_SETMASK, &programs, NULL);
    return started;
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*run)(void *), void *argument)
{
    if (is_engine_thread)
        return create_marked(thread, attributes, (Start){run, argument});
    return LIBC(pthread_create)(thread, attributes, run, argument);
}

/* Python, PoCL and LLVM all install handlers. Putting the program's back afterwards would lose the
 * signals that came meanwhile, so the engine's threads may read handlers but not set them. Only a
 * crash handler, such as gfortran's, may remove itself: it then raises its signal again. */
static bool may_set(int number, sighandler_t handler)
{
    bool is_crash = number == SIGABRT;
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
        is_crash |= number == faults[i];
    return !is_engine_thread || (is_crash && handler == SIG_DFL);
}

EXPORT int sigaction(int number, const struct sigaction *action, struct sigaction *previous)
{
    bool is_set = action && may_set(number, action->sa_handler);
    return LIBC(sigaction)(number, is_set ? action : NULL, previous);
}

EXPORT sighandler_t signal(int number, sighandler_t handler)
{
    struct sigaction current;
    if (may_set(number, handler))
        return LIBC(signal)(number, handler);
    return sigaction(number, NULL, &current) ? SIG_ERR : current.sa_handler;
}
