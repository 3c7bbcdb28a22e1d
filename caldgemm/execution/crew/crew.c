/* Threads that work through a queue of merges together, without the GIL.
 *
 * All of them take small pieces of the first merge in the queue. So merges end in order and as
 * early as they can, and a thread that loses its core holds up little.
 */
#include <pthread.h>
#include <stdbool.h>
#include <time.h>

#include "merge.h"

#define EXPORTED __attribute__((visibility("default")))

enum { PIECE = 1 << 16 }; /* doubles */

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

struct crew {
    pthread_mutex_t lock; /* guards the queue, and the progress of every job */
    pthread_cond_t changed;
    struct job *queue; /* those with rows left to take */
    bool dismissed;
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

/* Called with the lock held, which it lets go of while it copies. */
static void merge_next_piece(struct crew *crew)
{
    struct job *job = crew->queue;
    size_t first = job->rows_taken, rows = (PIECE + job->columns - 1) / job->columns;
    if (first == 0)
        job->started = now();
    if (rows >= job->rows - first) {
        rows = job->rows - first;
        crew->queue = job->next;
    }
    job->rows_taken += rows;

    pthread_mutex_unlock(&crew->lock);
    double seconds = timed_merge(job, first, rows);
    pthread_mutex_lock(&crew->lock);

    job->thread_seconds += seconds;
    if ((job->rows_done += rows) == job->rows)
        pthread_cond_signal(&job->done);
}

/* The caller owns a crew's memory, of this many bytes. */
EXPORTED const size_t crew_bytes = sizeof(struct crew);

EXPORTED void crew_init(struct crew *crew)
{
    *crew = (struct crew){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
}

/* Makes this thread a member, until the crew is dismissed and its queue is empty. */
EXPORTED void crew_serve(struct crew *crew)
{
    pthread_mutex_lock(&crew->lock);
    while (crew->queue || !crew->dismissed) {
        if (crew->queue)
            merge_next_piece(crew);
        else
            pthread_cond_wait(&crew->changed, &crew->lock);
    }
    pthread_mutex_unlock(&crew->lock);
}

EXPORTED void crew_dismiss(struct crew *crew)
{
    pthread_mutex_lock(&crew->lock);
    crew->dismissed = true;
    pthread_cond_broadcast(&crew->changed);
    pthread_mutex_unlock(&crew->lock);
}

/* Returns when the target is written. Urgent merges pass the others in the queue. */
EXPORTED struct effort crew_merge(struct crew *crew, double *target, size_t target_pitch,
                                  const double *source, size_t source_pitch, size_t rows,
                                  size_t columns, double beta, bool urgent)
{
    struct job job = {
        .target = target, .target_pitch = target_pitch,
        .source = source, .source_pitch = source_pitch,
        .rows = rows, .columns = columns, .beta = beta, .urgent = urgent,
        .done = PTHREAD_COND_INITIALIZER,
    };
    pthread_mutex_lock(&crew->lock);
    if (rows * columns <= PIECE || crew->dismissed) {
        pthread_mutex_unlock(&crew->lock);
        double seconds = timed_merge(&job, 0, rows);
        return (struct effort){seconds, seconds};
    }
    struct job **place = &crew->queue;
    while (*place && (*place)->urgent >= urgent)
        place = &(*place)->next;
    job.next = *place;
    *place = &job;
    pthread_cond_broadcast(&crew->changed);
    while (job.rows_done < rows)
        pthread_cond_wait(&job.done, &crew->lock);
    pthread_mutex_unlock(&crew->lock);
    pthread_cond_destroy(&job.done);
    return (struct effort){now() - job.started, job.thread_seconds};
}
