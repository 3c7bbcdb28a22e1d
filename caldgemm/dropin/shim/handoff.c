/* Passing requests to the engine's thread, one at a time, also across fork and exit.
 *
 * A caller takes its turn, posts a request and waits. The loop in bootstrap.py claims the request
 * and answers. Until it is claimed, the caller may take it back and use its own BLAS. The two sides
 * share only atomics and semaphores, so a signal handler that calls exit finds no lock in its way.
 */
#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { GIL_TIMEOUT_SECONDS = 3, EXIT_TIMEOUT_SECONDS = 30 };
enum { LOADER_TIMEOUT_MILLISECONDS = 1000, WAKING_MILLISECONDS = 20 };

/* The engine runs IN_PROGRAMS_PYTHON, or EMBEDDED with a Python of its own. */
static _Atomic enum { UNSTARTED, IN_PROGRAMS_PYTHON, EMBEDDED, LEFT_IN_PARENT } engine;
static atomic_bool disabled, exiting, native_threads_starve;

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static Request *_Atomic posted;
static atomic_bool computed;
static sem_t wake, answered, stopped;
static _Atomic Function next_fork;

static pthread_mutex_t scouting = PTHREAD_MUTEX_INITIALIZER;
static pthread_t scout;
static bool scout_is_stuck;

static void warn_once(const char *reason)
{
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&warned))
        dprintf(STDERR_FILENO, "caldgemm: warning: using the program's own BLAS: %s\n", reason);
}

/* --- The engine's side, called from bootstrap.py --- */

/* Wait until there may be a request to claim. Return false once a compiled program is exiting. */
EXPORT bool caldgemm_wait(void)
{
    while (sem_wait(&wake))
        continue;
    return !exiting;
}

EXPORT Request *caldgemm_claim(void)
{
    return atomic_exchange(&posted, NULL);
}

EXPORT void caldgemm_answer(bool was_computed)
{
    computed = was_computed;
    sem_post(&answered);
}

/* Send every later call to the program's BLAS. Without a reason, there is no warning. */
EXPORT void caldgemm_disable(const char *reason)
{
    if (reason)
        warn_once(reason);
    disabled = true;
    if (caldgemm_claim())
        caldgemm_answer(false);
}

EXPORT void caldgemm_stopped(void)
{
    sem_post(&stopped);
}

void fail_to_start(const char *what, const char *cause)
{
    char reason[1024];
    snprintf(reason, sizeof reason, "%s (%s)", what, cause ? cause : "no cause was given");
    caldgemm_disable(reason);
    caldgemm_stopped();
}

/* --- The program's side --- */

static struct timespec deadline_in(int64_t milliseconds)
{
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    int64_t nanoseconds = time.tv_nsec + milliseconds * 1000000;
    return (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

static bool wait_for(sem_t *semaphore, int seconds)
{
    struct timespec deadline = deadline_in(1000 * seconds);
    while (sem_timedwait(semaphore, &deadline))
        if (errno != EINTR)
            return false;
    return true;
}

static void *take_loaders_lock(void *unused)
{
    (void)dlsym(RTLD_DEFAULT, "dlsym");
    return unused;
}

static bool scout_returns(int milliseconds)
{
    struct timespec deadline = deadline_in(milliseconds);
    return !pthread_timedjoin_np(scout, NULL, &deadline);
}

/* dlopen and dlclose hold the loader's lock while constructors and destructors run, and the engine
 * may need it in any call. Nothing tells who has that lock, so a scout thread tries to take it. */
static bool loader_is_held(void)
{
    pthread_mutex_lock(&scouting);
    if (!scout_is_stuck || scout_returns(WAKING_MILLISECONDS))
        scout_is_stuck = start_engine_thread(&scout, take_loaders_lock) &&
                         !scout_returns(LOADER_TIMEOUT_MILLISECONDS);
    bool is_held = scout_is_stuck;
    pthread_mutex_unlock(&scouting);
    return is_held;
}

/* A driver that is torn down under a running product would turn the exit status into a crash. */
static void stop_at_exit(void)
{
    if (engine != EMBEDDED || is_engine_thread || atomic_exchange(&exiting, true))
        return;
    caldgemm_disable(NULL);
    sem_post(&wake);
    wait_for(&stopped, EXIT_TIMEOUT_SECONDS);
}

static bool start_engine(void)
{
    ProgramsPython python = programs_python();
    if (python == IDLE_PYTHON) {
        warn_once("the program's Python is too old, or is not running");
        return false;
    }
    if (is_python_thread())
        import_threading();
    engine = python == NO_PYTHON ? EMBEDDED : IN_PROGRAMS_PYTHON;
    if (engine == EMBEDDED)
        atexit(stop_at_exit);
    pthread_t thread;
    void *(*start)(void *) = engine == EMBEDDED ? start_in_own_python : start_in_programs_python;
    if (start_engine_thread(&thread, start))
        pthread_detach(thread);
    else
        fail_to_start("the engine cannot start", "no thread could be made");
    return !disabled;
}

static bool exchange(Request *request)
{
    /* An extension may hold the GIL while it waits for threads of its own, such as this one. */
    bool may_starve = engine == IN_PROGRAMS_PYTHON && !is_python_thread();
    if (may_starve && native_threads_starve)
        return false;
    request->thread = (unsigned long)pthread_self();
    posted = request;
    if (disabled && caldgemm_claim())
        return false;
    sem_post(&wake);
    while (!wait_for(&answered, GIL_TIMEOUT_SECONDS))
        if (may_starve && caldgemm_claim()) {
            native_threads_starve = true;
            warn_once("the program holds Python's GIL while threads outside Python multiply");
            return false;
        }
    return computed;
}

static bool take_turn(Request *request)
{
    if (engine == UNSTARTED)
        programs_python(); /* so that release_gil knows of it */
    Gil gil = release_gil();
    pthread_mutex_lock(&turn);

    bool is_first = engine == UNSTARTED;
    bool done = (!is_first || start_engine()) && exchange(request);
    if (is_first && engine == EMBEDDED)
        atexit(stop_at_exit); /* again, to come before the handlers of the drivers just loaded */

    restore_gil(gil); /* first, or the next request could be claimed and then starve */
    pthread_mutex_unlock(&turn);
    return done;
}

/* Return whether the engine did the work. If not, the program's library can still start afresh. */
bool offload(Request *request)
{
    request->outcome = NO_ENGINE;
    if (disabled)
        return false;
    if (engine == LEFT_IN_PARENT) {
        warn_once("drivers do not survive fork; start processes with exec, or Python's 'spawn'");
        return false;
    }
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (loader_is_held())
        request->outcome = LOADER_HELD;
    bool done = request->outcome != LOADER_HELD && take_turn(request);
    pthread_setcancelstate(cancel_state, NULL);
    return done;
}

/* OpenBLAS hangs in a fork while it multiplies, so ours waits for the request. In the program's
 * Python the engine's own hooks see to that. */
EXPORT pid_t fork(void)
{
    bool waits = engine == EMBEDDED && !is_engine_thread && !in_routine;
    if (waits)
        pthread_mutex_lock(&turn);
    pid_t child = ((pid_t (*)(void))next_definition("fork", &next_fork))();
    if (waits && child != 0)
        pthread_mutex_unlock(&turn);
    return child;
}

static void after_fork_in_child(void)
{
    pthread_mutex_init(&turn, NULL);
    pthread_mutex_init(&scouting, NULL);
    scout_is_stuck = false;
    if (engine != UNSTARTED)
        engine = LEFT_IN_PARENT;
}

AT_LOAD prepare(void)
{
    sem_init(&wake, 0, 0);
    sem_init(&answered, 0, 0);
    sem_init(&stopped, 0, 0);
    next_definition("fork", &next_fork);
    pthread_atfork(NULL, NULL, after_fork_in_child);
}
