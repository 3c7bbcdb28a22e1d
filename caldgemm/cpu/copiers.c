/* Threads that work through a queue of merges together, without the GIL.
 *
 * All of them take small pieces of the first merge in the queue. So merges end in order and as
 * early as they can, and a thread that loses its core holds up little. With no merge to
 * do, they fault in the pages of a new result.
 */
#include <pthread.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <time.h>

#include "merge.h"

#define EXPORTED __attribute__((visibility("default")))

enum {
    PIECE = 1 << 16,     /* doubles */
    HUGE_PAGE = 2 << 20, /* bytes */
    POPULATE_WRITE = 23, /* for madvise, since Linux 5.14; older headers lack the name */
};

struct effort {
    double seconds;        /* from the first piece's start */
    double thread_seconds; /* summed over the pieces */
};

struct job {
    double *target;
    const double *source;
    size_t target_pitch, source_pitch, rows, columns;
    double beta;
    bool urgent;
    size_t rows_taken, rows_done;
    double started, thread_seconds;
    pthread_cond_t done;
    struct job *next;
};

struct team {
    pthread_mutex_t lock; /* guards the queue, and the progress of every job */
    pthread_cond_t changed;
    struct job *queue; /* those with rows left to take */
    uintptr_t unpaged, unpaged_end;
    bool closed;
};

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double timed_merge(const struct job *job, size_t first, size_t rows)
{
    double start = now();
    merge_rows(job->target + first * job->target_pitch, job->target_pitch,
               job->source + first * job->source_pitch, job->source_pitch, rows, job->columns,
               job->beta);
    return now() - start;
}

/* This and the next are called with the lock held, and let go of it while they work. */
static void merge_next_piece(struct team *team)
{
    struct job *job = team->queue;
    size_t first = job->rows_taken, rows = (PIECE + job->columns - 1) / job->columns;
    if (first == 0)
        job->started = now();
    if (rows >= job->rows - first) {
        rows = job->rows - first;
        team->queue = job->next;
    }
    job->rows_taken += rows;

    pthread_mutex_unlock(&team->lock);
    double seconds = timed_merge(job, first, rows);
    pthread_mutex_lock(&team->lock);

    job->thread_seconds += seconds;
    if ((job->rows_done += rows) == job->rows)
        pthread_cond_signal(&job->done);
}

static void page_in_next_piece(struct team *team)
{
    uintptr_t start = team->unpaged, end = start - start % HUGE_PAGE + HUGE_PAGE;
    team->unpaged = end = end < team->unpaged_end ? end : team->unpaged_end;
    pthread_mutex_unlock(&team->lock);
    madvise((void *)start, end - start, POPULATE_WRITE); /* changes no data, so it may fail */
    pthread_mutex_lock(&team->lock);
}

/* The caller owns a team's memory, of this many bytes. */
EXPORTED const size_t team_bytes = sizeof(struct team);

EXPORTED void team_init(struct team *team)
{
    *team = (struct team){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
}

/* Makes this thread a member, until the team is closed and its queue is empty. */
EXPORTED void team_serve(struct team *team)
{
    pthread_mutex_lock(&team->lock);
    while (team->queue || !team->closed) {
        if (team->queue)
            merge_next_piece(team);
        else if (team->unpaged < team->unpaged_end)
            page_in_next_piece(team);
        else
            pthread_cond_wait(&team->changed, &team->lock);
    }
    pthread_mutex_unlock(&team->lock);
}

EXPORTED void team_close(struct team *team)
{
    pthread_mutex_lock(&team->lock);
    team->closed = true;
    pthread_cond_broadcast(&team->changed);
    pthread_mutex_unlock(&team->lock);
}

/* Replaces the range to fault in, which starts on a page, and returns at once. */
EXPORTED void team_page_in(struct team *team, uintptr_t start, uintptr_t end)
{
    pthread_mutex_lock(&team->lock);
    team->unpaged = start;
    team->unpaged_end = end;
    pthread_cond_broadcast(&team->changed);
    pthread_mutex_unlock(&team->lock);
}

/* Returns when the target is written. Urgent merges pass the others in the queue. */
EXPORTED struct effort team_merge(struct team *team, double *target, size_t target_pitch,
                                  const double *source, size_t source_pitch, size_t rows,
                                  size_t columns, double beta, bool urgent)
{
    struct job job = {
        .target = target, .target_pitch = target_pitch,
        .source = source, .source_pitch = source_pitch,
        .rows = rows, .columns = columns, .beta = beta, .urgent = urgent,
        .done = PTHREAD_COND_INITIALIZER,
    };
    pthread_mutex_lock(&team->lock);
    if (rows * columns <= PIECE || team->closed) {
        pthread_mutex_unlock(&team->lock);
        double seconds = timed_merge(&job, 0, rows);
        return (struct effort){seconds, seconds};
    }
    struct job **place = &team->queue;
    while (*place && (*place)->urgent >= urgent)
        place = &(*place)->next;
    job.next = *place;
    *place = &job;
    pthread_cond_broadcast(&team->changed);
    while (job.rows_done < rows)
        pthread_cond_wait(&job.done, &team->lock);
    pthread_mutex_unlock(&team->lock);
    pthread_cond_destroy(&job.done);
    return (struct effort){now() - job.started, job.thread_seconds};
}
