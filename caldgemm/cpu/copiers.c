/* A pool of threads that works through a queue of merges together, without the GIL.
 *
 * All of them take small pieces of the first merge in the queue. So merges end in order and as
 * early as they can, and a thread that loses its core holds up little. They also fault in the
 * pages of a new result. Waking a thread can take as long as a small merge, so for a few
 * milliseconds they can be told to poll instead of sleeping.
 */
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <time.h>

#include "gather.h"
#include "merge.h"
#include "mirror.h"

#define EXPORTED __attribute__((visibility("default")))

enum {
    PIECE = 1 << 16,     /* doubles, at most */
    LEAST_PIECES = 64,   /* of a merge, so that its threads end together */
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
    const struct gathering *gathering; /* takes the source's place, unless it is null */
    const struct mirror *mirror;       /* also gets the source, unless it is null */
    size_t target_pitch, source_pitch, rows, columns;
    double beta;
    bool urgent;
    size_t rows_taken, rows_done;
    double started, thread_seconds;
    pthread_cond_t done;
    struct job *next;
};

struct pool {
    pthread_mutex_t lock; /* guards the queue, and the progress of every job */
    pthread_cond_t changed;
    struct job *queue; /* the jobs with rows left to take */
    uintptr_t unpaged, unpaged_end;
    unsigned threads;
    bool closed;
    _Atomic double awake_until; /* until then, threads poll the next field */
    _Atomic unsigned changes;
};

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void lock(struct pool *pool)
{
    while (pthread_mutex_trylock(&pool->lock))
        if (now() >= pool->awake_until) {
            pthread_mutex_lock(&pool->lock);
            return;
        }
}

/* With the next function, a stand-in for a condition variable. The lock must be held. */
static void announce(struct pool *pool, pthread_cond_t *condition)
{
    pool->changes++;
    pthread_cond_broadcast(condition);
}

static void await(struct pool *pool, pthread_cond_t *condition)
{
    if (now() >= pool->awake_until) {
        pthread_cond_wait(condition, &pool->lock);
        return;
    }
    unsigned seen = pool->changes;
    pthread_mutex_unlock(&pool->lock);
    while (pool->changes == seen && now() < pool->awake_until)
        sched_yield();
    lock(pool);
}

static double timed_merge(const struct job *job, size_t first, size_t rows)
{
    double start = now();
    if (job->gathering)
        merge_gathered(job->target, job->target_pitch, job->gathering, first, first + rows,
                       job->columns, job->beta);
    else
        merge_rows(job->target + first * job->target_pitch, job->target_pitch,
                   job->source + first * job->source_pitch, job->source_pitch, rows, job->columns,
                   job->beta);
    if (job->mirror)
        mirror_rows(*job->mirror, job->source, job->source_pitch, first, first + rows, job->rows,
                    job->columns);
    _mm_sfence(); /* before a device or another thread reads what was streamed */
    return now() - start;
}

/* Call this and the next with the lock held. They release it while they work. */
static void merge_next_piece(struct pool *pool)
{
    struct job *job = pool->queue;
    size_t first = job->rows_taken, rows = (PIECE + job->columns - 1) / job->columns;
    if (rows > job->rows / LEAST_PIECES)
        rows = (job->rows + LEAST_PIECES - 1) / LEAST_PIECES;
    size_t multiple = job->mirror ? MIRRORED_ROWS : job->gathering ? block_rows(job->gathering) : 1;
    rows = (rows + multiple - 1) / multiple * multiple;
    if (first == 0)
        job->started = now();
    if (rows >= job->rows - first) {
        rows = job->rows - first;
        pool->queue = job->next;
    }
    job->rows_taken += rows;

    pthread_mutex_unlock(&pool->lock);
    double seconds = timed_merge(job, first, rows);
    lock(pool);

    job->thread_seconds += seconds;
    if ((job->rows_done += rows) == job->rows)
        announce(pool, &job->done);
}

static void page_in_next_piece(struct pool *pool)
{
    uintptr_t start = pool->unpaged, end = start - start % HUGE_PAGE + HUGE_PAGE;
    pool->unpaged = end = end < pool->unpaged_end ? end : pool->unpaged_end;
    pthread_mutex_unlock(&pool->lock);
    madvise((void *)start, end - start, POPULATE_WRITE); /* changes no data, so it may fail */
    lock(pool);
}

/* The caller owns a pool's memory, of this many bytes. */
EXPORTED const size_t pool_bytes = sizeof(struct pool);

EXPORTED void pool_init(struct pool *pool)
{
    *pool = (struct pool){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
}

/* Work on the calling thread, until the pool is closed and its queue is empty. */
EXPORTED void pool_serve(struct pool *pool)
{
    lock(pool);
    /* Merging into untouched pages is slower than faulting them in beforehand, and a busy pool has
     * no idle time for that. So every third thread puts pages ahead of merges. */
    bool pages_first = ++pool->threads % 3 == 0;
    while (pool->queue || !pool->closed) {
        if (pool->unpaged < pool->unpaged_end && (pages_first || !pool->queue))
            page_in_next_piece(pool);
        else if (pool->queue)
            merge_next_piece(pool);
        else
            await(pool, &pool->changed);
    }
    pthread_mutex_unlock(&pool->lock);
}

EXPORTED void pool_close(struct pool *pool)
{
    lock(pool);
    pool->closed = true;
    announce(pool, &pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

/* Replace the range to fault in, which starts on a page, and return at once. */
EXPORTED void pool_page_in(struct pool *pool, uintptr_t start, uintptr_t end)
{
    lock(pool);
    pool->unpaged = start;
    pool->unpaged_end = end;
    announce(pool, &pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

EXPORTED void pool_stay_awake(struct pool *pool, double seconds)
{
    lock(pool);
    pool->awake_until = now() + seconds;
    announce(pool, &pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

/* Queue a merge, and wait until the target is written. Urgent merges go ahead of the others. */
EXPORTED struct effort pool_merge(struct pool *pool, double *target, size_t target_pitch,
                                  const double *source, size_t source_pitch, size_t rows,
                                  size_t columns, double beta, bool urgent,
                                  const struct gathering *gathering, const struct mirror *mirror)
{
    struct job job = {
        .target = target, .target_pitch = target_pitch,
        .source = source, .source_pitch = source_pitch,
        .gathering = gathering, .mirror = mirror,
        .rows = rows, .columns = columns, .beta = beta, .urgent = urgent,
        .done = PTHREAD_COND_INITIALIZER,
    };
    lock(pool);
    if (rows * columns <= PIECE || pool->closed) {
        pthread_mutex_unlock(&pool->lock);
        double seconds = timed_merge(&job, 0, rows);
        return (struct effort){seconds, seconds};
    }
    struct job **place = &pool->queue;
    while (*place && (*place)->urgent >= urgent)
        place = &(*place)->next;
    job.next = *place;
    *place = &job;
    announce(pool, &pool->changed);
    while (job.rows_done < rows)
        await(pool, &job.done);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_destroy(&job.done);
    return (struct effort){now() - job.started, job.thread_seconds};
}
