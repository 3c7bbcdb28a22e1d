/* Counts of the program's calls, which `caldgemm run --stats` prints at exit. */
#include "shim.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

static pid_t stats_process; /* the one that `caldgemm run --stats` became; 0 without that flag */
static struct rusage children_at_load;

static void forget_parents_totals(void)
{
    for (Routine *const *routine = routines; *routine; routine++)
        (*routine)->on_engine = (*routine)->on_own_blas = (Totals){0};
}

AT_LOAD read_settings(void)
{
    stats_process = number_setting("CALDGEMM_RUN_STATS", 0);
    getrusage(RUSAGE_CHILDREN, &children_at_load);
    pthread_atfork(NULL, NULL, forget_parents_totals);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

double start_timing(void)
{
    return stats_process ? now() : 0;
}

static void add(_Atomic double *total, double amount)
{
    double seen = *total; /* += would need libatomic */
    while (!atomic_compare_exchange_weak(total, &seen, seen + amount))
        continue;
}

void count(Totals *totals, const Request *request, double start)
{
    if (!stats_process)
        return;
    add(&totals->calls, 1);
    add(&totals->flops, request->work.flops);
    add(&totals->device_flops, request->device_flops);
    add(&totals->emulated_flops, request->emulated_flops);
    add(&totals->seconds, now() - start);
}

/* Tell a program from a launcher, which makes no calls: its children print the statistics. */
static bool is_the_whole_program(void)
{
    struct rusage children = {0};
    getrusage(RUSAGE_CHILDREN, &children);
    return getpid() == stats_process && !memcmp(&children, &children_at_load, sizeof children);
}

static double calls_of(const Routine *routine)
{
    return routine->on_engine.calls + routine->on_own_blas.calls;
}

static void print_line(const Routine *routine, bool with_share)
{
    const Totals *offloaded = &routine->on_engine, *others = &routine->on_own_blas;
    char share[32] = "";
    if (with_share && offloaded->flops)
        snprintf(share, sizeof share, ", %.0f%% on devices",
                 100 * offloaded->device_flops / offloaded->flops);
    dprintf(STDERR_FILENO,
            "caldgemm: offloaded %.0f of %.0f %s calls "
            "(%.3g flops in %.3f s%s; the others %.3g flops in %.3f s)\n",
            offloaded->calls, calls_of(routine), routine->name, offloaded->flops,
            offloaded->seconds, share, others->flops, others->seconds);
}

__attribute__((destructor)) static void print_stats(void)
{
    double calls = 0, flops = 0, device_flops = 0, emulated_flops = 0;
    for (Routine *const *routine = routines; *routine; routine++) {
        calls += calls_of(*routine);
        flops += (*routine)->on_engine.flops;
        device_flops += (*routine)->on_engine.device_flops;
        emulated_flops += (*routine)->on_engine.emulated_flops;
    }
    if (!stats_process || !(calls || is_the_whole_program()))
        return;
    print_line(routines[0], false); /* scripts rely on dgemm's line, and on its form */
    for (Routine *const *routine = routines + 1; *routine; routine++)
        if (calls_of(*routine))
            print_line(*routine, true);
    if (flops)
        dprintf(STDERR_FILENO, "caldgemm: devices did %.0f%% of the offloaded flops\n",
                100 * device_flops / flops);
    if (emulated_flops)
        dprintf(STDERR_FILENO, "caldgemm: %.0f%% of the offloaded flops were emulated on INT8\n",
                100 * emulated_flops / flops);
}
