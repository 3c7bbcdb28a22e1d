/* merge_gathered: merge_rows for a source that is strided, transposed or interleaved, and for a
 * target of which only a triangle may be touched.
 *
 * It gathers the source block by block into a buffer that stays in the cache, and merges from there.
 */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#include "merge.h"

struct part {
    const double *start;
    ptrdiff_t pitch, step; /* doubles from row to row, and from column to column */
    double sign;
};

/* Element (i, j) is element (i / high, j / wide) of parts[i % high][j % wide], times its sign. It is
 * merged only if lowest <= j - i <= highest. */
struct gathering {
    ptrdiff_t high, wide, lowest, highest;
    struct part parts[2][2];
};

enum {
    BLOCK = 4096,         /* doubles */
    TRANSPOSED_ROWS = 64, /* of a block, so that it reads a few whole lines of each column */
    COLUMNS_AHEAD = 4, /* more would evict each other where the pitch is a power of two */
};

static inline bool is_transposed(const struct gathering *source)
{
    return labs(source->parts[0][0].pitch) < labs(source->parts[0][0].step);
}

static inline ptrdiff_t block_rows(const struct gathering *source)
{
    return is_transposed(source) ? TRANSPOSED_ROWS : 2;
}

/* Fill the block with these rows and columns, reading each part in the order of its memory. */
static void gather(double *restrict block, ptrdiff_t pitch, const struct gathering *source,
                   ptrdiff_t top, ptrdiff_t left, ptrdiff_t rows, ptrdiff_t columns)
{
    ptrdiff_t high = source->high, wide = source->wide;
    rows /= high;
    columns /= wide;
    for (ptrdiff_t s = 0; s < high; s++)
        for (ptrdiff_t t = 0; t < wide; t++) {
            struct part part = source->parts[s][t];
            const double *from = part.start + top / high * part.pitch + left / wide * part.step;
            double *to = block + s * pitch + t;
            if (is_transposed(source))
                for (ptrdiff_t j = 0; j < columns; j++, from += part.step, to += wide) {
                    for (ptrdiff_t i = 0; i <= rows; i += LINE)
                        __builtin_prefetch(from + COLUMNS_AHEAD * part.step + i * part.pitch);
                    for (ptrdiff_t i = 0; i < rows; i++)
                        to[i * high * pitch] = part.sign * from[i * part.pitch];
                }
            else
                for (ptrdiff_t i = 0; i < rows; i++, from += part.pitch, to += high * pitch)
                    for (ptrdiff_t j = 0; j < columns; j++)
                        to[j * wide] = part.sign * from[j * part.step];
        }
}

/* Merge the rows from `top` up to `bottom`. */
static void merge_gathered(double *target, ptrdiff_t target_pitch, const struct gathering *source,
                           ptrdiff_t top, ptrdiff_t bottom, ptrdiff_t columns, double beta)
{
    double block[BLOCK + TRANSPOSED_ROWS * LINE];
    ptrdiff_t height = block_rows(source), width = BLOCK / height;
    ptrdiff_t pitch = width + LINE; /* so that a column does not fall into one set of the cache */
    for (; top < bottom; top += height) {
        ptrdiff_t rows = clamped(bottom - top, 0, height);
        /* Blocks meet where the target's lines do, since only whole lines are streamed. */
        ptrdiff_t skew = place_in_line(target + top * target_pitch);
        for (ptrdiff_t edge = skew % source->wide - skew; edge < columns; edge += width) {
            ptrdiff_t left = clamped(edge, 0, columns), right = clamped(edge + width, 0, columns);
            if (right <= top + source->lowest || left >= top + rows + source->highest)
                continue;
            gather(block, pitch, source, top, left, rows, right - left);
            for (ptrdiff_t i = top; i < top + rows; i++) {
                ptrdiff_t first = clamped(i + source->lowest, left, right);
                ptrdiff_t end = clamped(i + source->highest + 1, first, right);
                merge_rows(target + i * target_pitch + first, 0,
                           block + (i - top) * pitch + first - left, 0, 1, end - first, beta);
            }
        }
    }
}
