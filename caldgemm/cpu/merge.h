/* merge_rows: target = beta * target + source, at the speed of memory, for x86-64.
 *
 * An ordinary store first reads the line that it overwrites. A streaming store does not, so a copy
 * crosses the memory bus twice instead of three times. Wider vectors than SSE2's gain nothing.
 */
#pragma once

#include <emmintrin.h>
#include <stddef.h>
#include <stdint.h>

enum {
    LINE = 8,    /* doubles in a cache line */
    AHEAD = 512, /* a page of doubles: the hardware does not prefetch across pages or rows */
};

static inline ptrdiff_t clamped(ptrdiff_t value, ptrdiff_t least, ptrdiff_t most)
{
    return value < least ? least : value > most ? most : value;
}

static inline ptrdiff_t place_in_line(const double *element)
{
    return (uintptr_t)element / sizeof(double) % LINE;
}

static inline void prefetch(const double *row, const double *next_row, size_t at, size_t columns)
{
    at += columns < AHEAD ? columns : AHEAD;
    _mm_prefetch((const char *)(at < columns ? row + at : next_row + (at - columns)), _MM_HINT_T1);
}

static inline void merge_one(double *target, const double *source, double beta)
{
    *target = beta == 0 ? *source : beta * *target + *source;
}

static inline __m128d load_pair(const double *source, ptrdiff_t at, ptrdiff_t step)
{
    return _mm_set_pd(source[(at + 1) * step], source[at * step]);
}

/* Stream one line from every step-th double. All loads come first: a load that follows a streaming
 * store to the same place in another page (4K aliasing) can make a copy 15 times slower. A NumPy
 * array, which starts 16 bytes into its page, would meet that beside a staging buffer. */
static inline void stream_line(double *target, const double *source, ptrdiff_t step)
{
    __m128d first = load_pair(source, 0, step), second = load_pair(source, 2, step);
    __m128d third = load_pair(source, 4, step), fourth = load_pair(source, 6, step);
    _mm_stream_pd(target, first);
    _mm_stream_pd(target + 2, second);
    _mm_stream_pd(target + 4, third);
    _mm_stream_pd(target + 6, fourth);
}

static inline void add_line(double *target, const double *source, double beta)
{
    for (int i = 0; i < LINE; i += 2) {
        __m128d scaled = _mm_mul_pd(_mm_set1_pd(beta), _mm_load_pd(target + i));
        _mm_store_pd(target + i, _mm_add_pd(scaled, _mm_loadu_pd(source + i)));
    }
}

/* Pitches count doubles. With beta 0, the target is never read. A store fence must follow. */
static void merge_rows(double *target, size_t target_pitch, const double *source,
                       size_t source_pitch, size_t rows, size_t columns, double beta)
{
    if (target_pitch == columns && source_pitch == columns) {
        columns *= rows;
        rows = 1;
    }
    for (; rows; rows--) {
        double *next_target = rows > 1 ? target + target_pitch : target;
        const double *next_source = rows > 1 ? source + source_pitch : source;
        size_t at = 0;
        /* Streaming pays only for whole lines. */
        for (; at < columns && place_in_line(target + at); at++)
            merge_one(target + at, source + at, beta);
        for (; at + LINE <= columns; at += LINE) {
            prefetch(source, next_source, at, columns);
            if (beta == 0) {
                stream_line(target + at, source + at, 1);
            } else {
                prefetch(target, next_target, at, columns);
                add_line(target + at, source + at, beta);
            }
        }
        for (; at < columns; at++)
            merge_one(target + at, source + at, beta);
        target = next_target;
        source = next_source;
    }
}
