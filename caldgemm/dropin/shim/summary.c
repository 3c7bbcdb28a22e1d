/* The text of the statistics: what each routine offloaded, and then where the time went. */
#include "shim.h"

#include <math.h>
#include <stdlib.h>

static const char *const OUTCOMES[OUTCOME_COUNT] = {
    [OFFLOADED] = "offloaded",
    [OFFLOADED_FROM_PYTHON] = "offloaded before NumPy's or SciPy's copies",
    [NO_GAIN] = "on the CPU: no device was ready that would be faster",
    [LEFT_BY_DEVICES] = "on the CPU: the devices failed, or came too late",
    [UNSUITABLE] = "on the CPU: a workspace query, or bad or unusual arguments",
    [FROM_AN_ENGINE] = "on the CPU: the share of the program's own Engine",
    [TOO_SMALL] = "on the CPU: too small",
    [NO_ENGINE] = "on the CPU: offloading had failed, as the warning says",
    [LOADER_HELD] = "on the CPU: a library was being loaded or unloaded",
    [ONLY_WATCHED] = "on the CPU: caldgemm does not offload this routine",
    [HANDED_BACK] = "tried or weighed, and then handed back to NumPy or SciPy",
};

typedef struct {
    double calls, flops, device_flops, emulated_flops, seconds;
} Sum;

typedef struct {
    const char *routine, *outcome;
    double calls, seconds;
} Row;

/* Add up these outcomes of these routines. A difference of ledgers has dust where no call is. */
static Sum sum_of(const Ledger *ledger, int first, int end, Outcome least, Outcome limit)
{
    Sum sum = {0};
    for (int routine = first; routine < end; routine++)
        for (Outcome outcome = least; outcome < limit; outcome++) {
            const Totals *part = &ledger->of[routine][outcome];
            if (part->calls <= 0)
                continue;
            sum.calls += part->calls, sum.seconds += part->seconds, sum.flops += part->flops;
            sum.device_flops += part->device_flops, sum.emulated_flops += part->emulated_flops;
        }
    return sum;
}

bool has_calls(const Ledger *ledger)
{
    return sum_of(ledger, 0, ROUTINE_COUNT, OFFLOADED, OUTCOME_COUNT).calls;
}

static void write_routine(FILE *text, const Ledger *ledger, int routine)
{
    Sum offloaded = sum_of(ledger, routine, routine + 1, OFFLOADED, NO_GAIN);
    Sum others = sum_of(ledger, routine, routine + 1, NO_GAIN, ONLY_WATCHED);
    bool is_dgemm = routine == dgemm_index; /* scripts rely on its line, and on its form */
    if (!is_dgemm && !offloaded.calls && !others.calls)
        return;
    fprintf(text, "caldgemm: offloaded %.0f of %.0f %s calls (%.3g flops in %.3f s",
            offloaded.calls, offloaded.calls + others.calls, routines[routine]->name,
            offloaded.flops, offloaded.seconds);
    if (!is_dgemm && offloaded.flops)
        fprintf(text, ", %.0f%% on devices", 100 * offloaded.device_flops / offloaded.flops);
    fprintf(text, "; the others %.3g flops in %.3f s)\n", others.flops, others.seconds);
}

static void write_shares(FILE *text, const Ledger *ledger)
{
    Sum offloaded = sum_of(ledger, 0, ROUTINE_COUNT, OFFLOADED, NO_GAIN);
    if (offloaded.flops)
        fprintf(text, "caldgemm: devices did %.0f%% of the offloaded flops\n",
                100 * offloaded.device_flops / offloaded.flops);
    if (offloaded.emulated_flops >= 1)
        fprintf(text, "caldgemm: %.0f%% of the offloaded flops were emulated on INT8\n",
                100 * offloaded.emulated_flops / offloaded.flops);
}

static int longest_first(const void *one, const void *other)
{
    double difference = ((const Row *)other)->seconds - ((const Row *)one)->seconds;
    return (difference > 0) - (difference < 0);
}

static void write_times(FILE *text, const Ledger *ledger, const char *whose, double seconds)
{
    Row rows[ROUTINE_COUNT * OUTCOME_COUNT], *end = rows;
    for (int routine = 0; routine < ROUTINE_COUNT; routine++)
        for (Outcome outcome = 0; outcome < OUTCOME_COUNT; outcome++) {
            const Totals *totals = &ledger->of[routine][outcome];
            if (totals->calls > 0)
                *end++ = (Row){routines[routine]->name, OUTCOMES[outcome], totals->calls,
                               totals->seconds};
        }
    qsort(rows, end - rows, sizeof *rows, longest_first);

    double rest = seconds;
    fprintf(text, "caldgemm: the %.3f s of %s went to:\n", seconds, whose);
    for (const Row *row = rows; row < end; rest -= row++->seconds)
        fprintf(text, "caldgemm: %5.1f%% %9.3f s  %.0f %s call%s, %s\n",
                100 * row->seconds / seconds, row->seconds, row->calls, row->routine,
                row->calls == 1 ? "" : "s", row->outcome);
    rest = fmax(rest, 0); /* threads and workers may have had more time between them */
    fprintf(text, "caldgemm: %5.1f%% %9.3f s  everything else\n", 100 * rest / seconds, rest);
}

void summarise(FILE *text, const Ledger *ledger, const char *whose, double seconds)
{
    for (int routine = 0; routine < ROUTINE_COUNT; routine++)
        write_routine(text, ledger, routine);
    write_shares(text, ledger);
    write_times(text, ledger, whose, seconds);
}
