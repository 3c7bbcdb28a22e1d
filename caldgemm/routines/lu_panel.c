/* A team of threads factors one tall panel, P A = L U, by LAPACK's recursion and its pivoting rule.
 *
 * LAPACK searches and eliminates each column on one core, and that is most of a panel's time. Here
 * every column is shared out by rows, which takes microseconds, so the members spin between tasks.
 * The first to arrive leads: it posts each task as one piece for each member. Anyone may take a
 * piece whose owner has not, so a member that is late, asleep or missing holds nothing up.
 */
#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define EXPORTED __attribute__((visibility("default")))

enum {
    MOST_MEMBERS = 64,
    LEAF_COLUMNS = 8,    /* narrower blocks are not halved */
    FEWEST_COLUMNS = 16, /* in a piece */
    FEWEST_ROWS = 128,
    ROWS_AT_ONCE = 4096, /* between two looks at `stop` */
    SPINS = 4096,        /* before a waiting thread gives up its core */
};

typedef int64_t Index; /* on a little-endian machine, a BLAS with 32-bit integers reads it too */
typedef void Dgemm(const char *, const char *, Index *, Index *, Index *, const double *, double *,
                   Index *, double *, Index *, const double *, double *, Index *, size_t, size_t);
typedef void Dtrsm(const char *, const char *, const char *, const char *, Index *, Index *,
                   const double *, double *, Index *, double *, Index *, size_t, size_t, size_t,
                   size_t);

/* lu_panel.py has the same fields. */
struct panel {
    double *a;
    Index *pivots;
    Index rows, columns, pitch, members, info;
    Dgemm *dgemm;
    Dtrsm *dtrsm;
    const atomic_bool *stop;
};

struct piece {
    atomic_bool is_open;
    Index begin, end; /* rows or columns */
    Index best_row;   /* its candidate for the next pivot */
    double best;
    char padding[128]; /* keeps the next piece off this one's line of the cache */
};

struct team;
typedef void Task(struct team *, struct piece *);

struct team {
    struct panel panel;
    Task *task;
    Index left, middle, right; /* columns [left, middle) act on columns [middle, right) */
    atomic_int arrivals;
    atomic_bool is_finished;
    struct piece pieces[MOST_MEMBERS];
    atomic_int unfinished;
};

#define A(row, column) team->panel.a[(row) + (column) * team->panel.pitch]

static const double ONE = 1, MINUS_ONE = -1;

static Index smaller(Index x, Index y)
{
    return x < y ? x : y;
}

/* --- Sharing a task --- */

static void wait_a_moment(int *spins)
{
    if (*spins == SPINS) {
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
        return;
    }
    ++*spins;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static bool take_open_pieces(struct team *team, int member)
{
    bool took_any = false;
    for (int i = 0; i < team->panel.members; i++) {
        struct piece *piece = &team->pieces[(member + i) % team->panel.members];
        if (piece->is_open && atomic_exchange(&piece->is_open, false)) {
            team->task(team, piece);
            team->unfinished--;
            took_any = true;
        }
    }
    return took_any;
}

/* Run a task on a range of rows or columns, and return the number of its pieces. */
static int share(struct team *team, Task *task, Index begin, Index end, Index shortest)
{
    int count = smaller(team->panel.members, (end - begin + shortest - 1) / shortest);
    team->task = task;
    team->unfinished = count;
    for (int i = 0; i < count; i++) {
        team->pieces[i].begin = begin + (end - begin) * i / count;
        team->pieces[i].end = begin + (end - begin) * (i + 1) / count;
        atomic_store_explicit(&team->pieces[i].is_open, true, memory_order_release);
    }
    take_open_pieces(team, 0);
    for (int spins = 0; team->unfinished;)
        wait_a_moment(&spins);
    return count;
}

static void help(struct team *team, int member)
{
    for (int spins = 0; !team->is_finished; wait_a_moment(&spins))
        if ((team->pieces[member].is_open || spins == SPINS) && take_open_pieces(team, member))
            spins = 0;
}

/* --- The tasks --- */

static void swap_rows(struct team *team, Index begin, Index end, Index first_row, Index end_row)
{
    for (Index column = begin; column < end; column++)
        for (Index row = first_row; row < end_row; row++) {
            double held = A(row, column);
            A(row, column) = A(team->panel.pivots[row], column);
            A(team->panel.pivots[row], column) = held;
        }
}

/* Find the first element of the largest magnitude in column `middle`, and pass over any NaN. */
static void search(struct team *team, struct piece *piece)
{
    const double *column = &A(0, team->middle);
    double best = -1;
    Index best_row = piece->begin;
    for (Index row = piece->begin; row < piece->end; row++)
        if (fabs(column[row]) > best)
            best = fabs(column[best_row = row]);
    piece->best = best, piece->best_row = best_row;
}

/* l = a / pivot, A22 = A22 - l u', and then search the next column. */
static void eliminate(struct team *team, struct piece *piece)
{
    Index begin = piece->begin, end = piece->end, diagonal = team->left;
    double *restrict l = &A(0, diagonal), pivot = l[diagonal];
    if (fabs(pivot) >= DBL_MIN)
        for (Index row = begin; row < end; row++)
            l[row] *= 1 / pivot;
    else if (pivot != 0) /* its reciprocal could overflow */
        for (Index row = begin; row < end; row++)
            l[row] /= pivot;
    for (Index column = team->middle; column < team->right; column++) {
        double *restrict target = &A(0, column), u = target[diagonal];
        for (Index row = begin; row < end; row++)
            target[row] -= l[row] * u;
    }
    if (team->middle < team->right)
        search(team, piece);
}

/* U12 = inverse(L11) P A12 */
static void solve_right(struct team *team, struct piece *piece)
{
    Index left = team->left, order = team->middle - left, width = piece->end - piece->begin;
    Index *pitch = &team->panel.pitch;
    swap_rows(team, piece->begin, piece->end, left, team->middle);
    team->panel.dtrsm("L", "L", "N", "U", &order, &width, &ONE, &A(left, left), pitch,
                      &A(left, piece->begin), pitch, 1, 1, 1, 1);
}

/* A22 = A22 - L21 U12 */
static void subtract(struct team *team, struct piece *piece)
{
    Index left = team->left, middle = team->middle, *pitch = &team->panel.pitch;
    Index width = team->right - middle, depth = middle - left;
    for (Index row = piece->begin; row < piece->end && !*team->panel.stop; row += ROWS_AT_ONCE) {
        Index height = smaller(ROWS_AT_ONCE, piece->end - row);
        team->panel.dgemm("N", "N", &height, &width, &depth, &MINUS_ONE, &A(row, left), pitch,
                          &A(left, middle), pitch, &ONE, &A(row, middle), pitch, 1, 1);
    }
}

/* L21 = P L21 */
static void swap_left(struct team *team, struct piece *piece)
{
    swap_rows(team, piece->begin, piece->end, team->middle, team->right);
}

/* --- The factorisation --- */

static void factor_leaf(struct team *team, Index left, Index right)
{
    struct panel *panel = &team->panel;
    team->middle = left, team->right = right;
    int count = share(team, search, left, panel->rows, FEWEST_ROWS);
    for (Index column = left; column < right; column++) {
        const struct piece *winner = team->pieces;
        for (int i = 1; i < count; i++)
            if (team->pieces[i].best > winner->best)
                winner = &team->pieces[i];
        /* As in LAPACK, a NaN on the diagonal stays: a zero in its place would mean singular. */
        panel->pivots[column] = isnan(A(column, column)) ? column : winner->best_row;
        swap_rows(team, left, right, column, column + 1);
        if (A(column, column) == 0 && !panel->info)
            panel->info = column + 1;
        team->left = column, team->middle = column + 1;
        count = share(team, eliminate, column + 1, panel->rows, FEWEST_ROWS);
    }
}

static void factor(struct team *team, Index left, Index right)
{
    if (right - left <= LEAF_COLUMNS) {
        factor_leaf(team, left, right);
        return;
    }
    Index middle = left + (right - left + LEAF_COLUMNS) / (2 * LEAF_COLUMNS) * LEAF_COLUMNS;
    factor(team, left, middle);
    if (*team->panel.stop)
        return;
    team->left = left, team->middle = middle, team->right = right;
    share(team, solve_right, middle, right, FEWEST_COLUMNS);
    share(team, subtract, middle, team->panel.rows, FEWEST_ROWS);
    factor(team, middle, right);
    team->middle = middle, team->right = right;
    if (!*team->panel.stop)
        share(team, swap_left, left, middle, FEWEST_COLUMNS);
}

/* The caller owns a team's memory, of this many bytes: a `struct panel`, and then zeros. */
EXPORTED const size_t team_bytes = sizeof(struct team);

/* Work until the panel is factored or stopped. It has at least as many rows as columns. */
EXPORTED void team_join(struct team *team)
{
    int member = team->arrivals++;
    if (member)
        help(team, member);
    else
        factor(team, 0, team->panel.columns);
    team->is_finished = true;
}
