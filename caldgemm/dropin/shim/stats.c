/* Counts of the program's calls, which `caldgemm run --stats` prints at exit.
 *
 * Python's workers end by _exit or by a signal, and so cannot print. Every descendant of the
 * outermost Python therefore counts in shared memory too, and that Python prints what they did not.
 */
#include "shim.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <time.h>
#include <unistd.h>

#define WORKERS_VARIABLE "CALDGEMM_RUN_WORKERS"

EXPORT __attribute__((weak)) int Py_IsInitialized(void);

pid_t stats_process;
static Ledger own;
static struct {
    Ledger made, printed;
} *workers;
static bool is_worker;
static double started;
static struct rusage children_at_load;
static PER_THREAD double counted_seconds;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static bool attach(int segment)
{
    struct shmid_ds facts;
    bool is_ours = !shmctl(segment, IPC_STAT, &facts) && facts.shm_segsz == sizeof *workers;
    void *memory = is_ours ? shmat(segment, NULL, 0) : (void *)-1;
    workers = memory == (void *)-1 ? NULL : memory;
    return workers;
}

/* Linux lets others attach to a removed segment, and frees it however its last process ends. */
static void share_with_workers(void)
{
    char number[16];
    int segment = shmget(IPC_PRIVATE, sizeof *workers, 0600);
    snprintf(number, sizeof number, "%d", segment);
    if (attach(segment))
        setenv(WORKERS_VARIABLE, number, true);
    shmctl(segment, IPC_RMID, NULL);
}

static void start_afresh_in_child(void)
{
    memset(&own, 0, sizeof own);
    is_worker = workers;
    started = now();
}

AT_LOAD start_counting(void)
{
    if (!(stats_process = number_setting("CALDGEMM_RUN_STATS", 0)))
        return;
    int programs_errno = errno;
    started = now();
    getrusage(RUSAGE_CHILDREN, &children_at_load);
    pthread_atfork(NULL, NULL, start_afresh_in_child);
    is_worker = getpid() != stats_process && attach(number_setting(WORKERS_VARIABLE, -1));
    if (!is_worker && Py_IsInitialized)
        share_with_workers();
    errno = programs_errno;
}

/* --- Counting --- */

/* Read a clock that skips what this thread has counted, so that no nested call counts twice. */
double start_timing(void)
{
    return stats_process ? now() - counted_seconds : 0;
}

static void add(_Atomic double *total, double amount)
{
    double seen = *total; /* += would need libatomic */
    while (amount && !atomic_compare_exchange_weak(total, &seen, seen + amount))
        continue;
}

static void add_totals(Totals *sum, const Totals *part, int sign)
{
    add(&sum->calls, sign * part->calls);
    add(&sum->flops, sign * part->flops);
    add(&sum->device_flops, sign * part->device_flops);
    add(&sum->emulated_flops, sign * part->emulated_flops);
    add(&sum->seconds, sign * part->seconds);
}

static void add_ledger(Ledger *sum, const Ledger *part, int sign)
{
    for (int routine = 0; routine < ROUTINE_COUNT; routine++)
        for (Outcome outcome = 0; outcome < OUTCOME_COUNT; outcome++)
            add_totals(&sum->of[routine][outcome], &part->of[routine][outcome], sign);
}

void count(const Routine *routine, const Request *request, double start)
{
    double flops = request->work.flops, seconds = start_timing() - start;
    Totals call = {
        1, flops, flops * request->device_share, flops * request->emulated_share, seconds,
    };
    counted_seconds += seconds;
    add_totals(&own.of[routine->index][request->outcome], &call, 1);
    if (is_worker)
        add_totals(&workers->made.of[routine->index][request->outcome], &call, 1);
}

/* --- Reporting --- */

/* For notebook.py: write the statistics since the last such call, if there are any. */
EXPORT void caldgemm_summarise_cell(char *buffer, size_t size)
{
    static Ledger earlier;
    static double cell_started;
    Ledger recent = own;
    if (workers && !is_worker)
        add_ledger(&recent, &workers->made, 1);
    add_ledger(&recent, &earlier, -1);
    add_ledger(&earlier, &recent, 1);
    FILE *text = fmemopen(buffer, size, "w");
    if (text && has_calls(&recent))
        summarise(text, &recent, "this cell", now() - cell_started);
    if (text)
        fclose(text);
    cell_started = now();
}

/* Tell a program from a launcher, which makes no calls: its children print the statistics. */
static bool is_the_whole_program(void)
{
    struct rusage children = {0};
    getrusage(RUSAGE_CHILDREN, &children);
    return getpid() == stats_process && !memcmp(&children, &children_at_load, sizeof children);
}

/* One write, so that the lines of processes that end together stay apart. */
static void print(const Ledger *ledger, const char *prefix)
{
    char whose[64], *lines = NULL;
    size_t size;
    FILE *text = open_memstream(&lines, &size);
    if (!text)
        return;
    snprintf(whose, sizeof whose, "%sprocess %d", prefix, getpid());
    summarise(text, ledger, whose, now() - started);
    fclose(text);
    dprintf(STDERR_FILENO, "%s", lines);
    free(lines);
}

__attribute__((destructor)) static void print_stats(void)
{
    static Ledger unprinted;
    if (!stats_process)
        return;
    if (has_calls(&own) || is_the_whole_program())
        print(&own, "");
    if (is_worker) {
        add_ledger(&workers->printed, &own, 1);
    } else if (workers) {
        add_ledger(&unprinted, &workers->made, 1);
        add_ledger(&unprinted, &workers->printed, -1);
        if (has_calls(&unprinted))
            print(&unprinted, "the workers of ");
    }
}
