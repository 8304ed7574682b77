/* Two rows of the image are blended into a line of floats, and pixels are picked from it. */
#include <stddef.h>

enum { CACHE_LINE = 64 };

/* Columns `first` to `first + count` of a channel, and where in them each pixel of the target lies. */
typedef struct {
    Plane plane;
    int first, count;
    int reach; /* From the first to the last of the values that one vector of pixels needs. */
    float *values, *weights;
    int *at;
} Line;

INLINE Ints load_words(const unsigned char *from, int step) {
    return step == 1 ? load_bytes(from) : step == 2 ? load_shorts(from) : load_ints(from);
}

/* Reads `step` bytes for each lane, so more than the sample where samples lie apart. */
INLINE Floats load_samples(const unsigned char *from, int type, int step) {
    if (type == FLOAT32) return (Floats)load_ints(from);
    Ints words = load_words(from, step);
    return as_floats(step == bytes_of(type) ? words : words & (type == UINT8 ? 0xff : 0xffff));
}

/* Does STATEMENT for each vector of a line, with `at` as its first value. The last vector overlaps the one before it,
   so that nothing past `count` is touched. Meanwhile `rows` rows are fetched from `coming` on: the frame's next row
   needs them, and they lie where no CPU would guess. */
#define ALONG_LINE(count, step, coming, rows, row_step, STATEMENT) \
    do { \
        ptrdiff_t at = 0, per_line = CACHE_LINE / (step); \
        while (at + per_line <= (count)) { \
            for (int row = 0; row < (rows); row++) \
                __builtin_prefetch((coming) + row * (row_step) + at * (step), 0, 2); \
            _Pragma("GCC unroll 4") for (int part = 0; part < per_line / LANES; part++, at += LANES) STATEMENT; \
        } \
        for (; at < (count); at += LANES) { \
            if (at > (count) - LANES) at = (count) - LANES; \
            STATEMENT; \
        } \
    } while (0)

INLINE void blend(float *to, const unsigned char *upper, long long row_step, long long ahead, float weight, int count,
                  int type, int step) {
    const unsigned char *lower = upper + row_step;
#define ROW(from) load_samples(from + at * step, type, step)
    if (weight == 0) ALONG_LINE(count, step, upper + ahead, 1, row_step, store_floats(to + at, ROW(upper)));
    else
        ALONG_LINE(count, step, upper + ahead, 2, row_step,
                   store_floats(to + at, ROW(upper) * (1 - weight) + ROW(lower) * weight));
}

/* A row of a Bayer image, its neighbours, and which lanes are green in a vector that starts at an even `at`. */
typedef struct {
    const unsigned char *above, *own, *below;
    Ints is_green;
} MosaicRow;

INLINE MosaicRow mosaic_row(const Plan *plan, Plane plane, int y, int first) {
    const unsigned char *column = plane.data + first * plane.step;
    return (MosaicRow){column + before(y) * plane.row_step, column + y * plane.row_step,
                       column + after(y, plan->size[DOWN]) * plane.row_step,
                       -(((Ints){GROUPS(0, 1, 2, 3)} ^ is_green_site(plan, y, first)) & 1)};
}

INLINE Floats greens(MosaicRow row, ptrdiff_t at, int type) {
    int step = bytes_of(type);
#define WORDS(from) load_words(from + at * step, step)
    Ints around = WORDS(row.own - step) + WORDS(row.own + step) + WORDS(row.above) + WORDS(row.below);
    return as_floats(choose(row.is_green, WORDS(row.own) << 2, around)) * 0.25f;
}

/* `count` is even. */
INLINE void blend_greens(float *to, const Plan *plan, Plane plane, Tap y, long long ahead, int first, int count,
                         int type) {
    MosaicRow upper = mosaic_row(plan, plane, y.at, first), lower = mosaic_row(plan, plane, y.at + !!y.weight, first);
    const unsigned char *coming = upper.own + ahead - plane.row_step;
    float weight = y.weight;
    if (weight == 0)
        ALONG_LINE(count, bytes_of(type), coming, 3, plane.row_step, store_floats(to + at, greens(upper, at, type)));
    else
        ALONG_LINE(count, bytes_of(type), coming, 4, plane.row_step,
                   store_floats(to + at, greens(upper, at, type) * (1 - weight) + greens(lower, at, type) * weight));
}

/* Vectors leave out the ends where they would read past them, and whole lines of unusual layouts. */
TARGET static void fill_line(const Plan *plan, const Line *line, int channel, Tap y, Tap next_y) {
    Plane plane = line->plane;
    int type = plan->sample_type, dense = plane.step == bytes_of(type), green = is_mosaic_green(plan, channel);
    int start = green, count = green ? (line->count - 2) & ~1 : line->count - !dense;
    float *to = line->values + start;
    const unsigned char *upper = plane.data + y.at * plane.row_step + line->first * plane.step;
    long long ahead = (next_y.at - y.at) * plane.row_step;
#define BLEND_IF(TYPE, STEP) \
    if (type == TYPE && plane.step == STEP) blend(to, upper, plane.row_step, ahead, y.weight, count, TYPE, STEP)
    if (count < LANES || plan->swapped || (green && !dense)) count = 0;
    else if (green && type == UINT8) blend_greens(to, plan, plane, y, ahead, line->first + 1, count, UINT8);
    else if (green && type == UINT16) blend_greens(to, plan, plane, y, ahead, line->first + 1, count, UINT16);
    else if (green) count = 0;
    else BLEND_IF(UINT8, 1);
    else BLEND_IF(UINT8, 2);
    else BLEND_IF(UINT8, 4);
    else BLEND_IF(UINT16, 2);
    else BLEND_IF(UINT16, 4);
    else BLEND_IF(FLOAT32, 4);
    else count = 0;
    if (start) line->values[0] = between_rows(plan, plane, channel, y, line->first);
    for (int at = start + count; at < line->count; at++)
        line->values[at] = between_rows(plan, plane, channel, y, line->first + at);
}

/* A neighbour that has no weight is left out, since it may be NaN or infinite. */
INLINE Floats mix(Floats left, Floats right, Floats weight) {
    return left * (1 - weight) + (Floats)((weight != 0) & (Ints)right) * weight;
}

/* Plain loads and shuffles are faster than the CPU's gather. */
INLINE Floats pick(const Line *line, int x) {
    const float *values = line->values;
    const int *at = line->at + x;
    Floats weights = (Floats)load_ints(line->weights + x);
#ifdef WINDOW
    if (line->reach < WINDOW) {
        int lowest = at[0] < at[LANES - 1] ? at[0] : at[LANES - 1];
        Ints within = load_ints(at) - lowest;
        return mix(pick_in_window(values + lowest, within), pick_in_window(values + lowest, within + 1), weights);
    }
#endif
    Floats low = SHUFFLE(load_groups(values, at), load_groups(values, at + 1), 0, 4, 1, 5);
    Floats high = SHUFFLE(load_groups(values, at + 2), load_groups(values, at + 3), 0, 4, 1, 5);
    return mix(SHUFFLE(low, high, 0, 1, 4, 5), SHUFFLE(low, high, 2, 3, 6, 7), weights);
}

INLINE void pick_pixels(const Line *line, int pixel, int x, Floats samples[3]) {
    const float *left = line->values, *right = left + pixel;
    const int *at = line->at + x;
    Floats weights = (Floats)load_ints(line->weights + x);
#define PIXELS(n) mix(load_groups(left, at + n), load_groups(right, at + n), SHUFFLE(weights, weights, n, n, n, n))
    Floats pixels[4] = {PIXELS(0), PIXELS(1), PIXELS(2), PIXELS(3)};
    transpose_groups(pixels);
    for (int channel = 0; channel < 3; channel++) samples[channel] = pixels[channel];
}
