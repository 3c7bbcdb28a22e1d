/* mirror_rows: rows of a source, copied to the columns of a symmetric result's other triangle.
 *
 * It follows the merge of the same few rows, so that it reads them from the cache.
 */
#pragma once

#include "merge.h"

/* Element (i, j) of the source goes to (j, i) here, if lowest <= j - i <= highest. */
struct mirror {
    double *start;
    ptrdiff_t pitch, lowest, highest;
};

enum { MIRRORED_ROWS = 32 }; /* at a time, which makes a few whole lines of each mirrored row */

static inline void stream_column(double *target, const double *source, ptrdiff_t pitch,
                                 ptrdiff_t at, ptrdiff_t end)
{
    for (; at < end && place_in_line(target + at); at++)
        target[at] = source[at * pitch];
    for (; at + LINE <= end; at += LINE)
        stream_line(target + at, source + at * pitch, pitch);
    for (; at < end; at++)
        target[at] = source[at * pitch];
}

/* Mirror about the rows from `top` up to `bottom`, of a source with `rows` in all. Each column is
 * cut a little higher, where the mirrored row's lines meet, since only whole lines are streamed. */
static void mirror_rows(struct mirror mirror, const double *source, ptrdiff_t pitch, ptrdiff_t top,
                        ptrdiff_t bottom, ptrdiff_t rows, ptrdiff_t columns)
{
    for (ptrdiff_t j = 0; j < columns; j++) {
        double *target = mirror.start + j * mirror.pitch;
        ptrdiff_t first = top - place_in_line(target + top);
        ptrdiff_t end = bottom < rows ? bottom - place_in_line(target + bottom) : rows;
        first = clamped(j - mirror.highest, first > 0 ? first : 0, rows);
        stream_column(target, source + j, pitch, first, clamped(j - mirror.lowest + 1, 0, end));
    }
}
