/* merge_rows sets target = beta * target + source, at the speed of memory, for x86-64.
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

static inline void stream_line(double *target, const double *source)
{
    for (int i = 0; i < LINE; i += 2)
        _mm_stream_pd(target + i, _mm_loadu_pd(source + i));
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
                stream_line(target + at, source + at);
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
