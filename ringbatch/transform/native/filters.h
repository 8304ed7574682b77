/* As lines.h, for filters with any number of taps: cubic, and all antialiasing. */

/* Room for a row's work. `across` is the taps of every pixel, padded with zeros to a multiple of four. */
typedef struct {
    int across, width;
    float *down, *spare;
} Filter;

static int padded(int count, int to) { return (count + to - 1) / to * to; }

/* The samples of a channel's own plane that a window has. */
typedef struct {
    int first, count;
} Span;

static Span span_of(const Plan *plan, int channel, int axis, Window window) {
    Tap first = window_tap(plan, channel, axis, window, 0), last = window_tap(plan, channel, axis, window, window.count - 1);
    return (Span){first.at, last.at + (last.weight != 0) - first.at + 1};
}

/* Writes the weight of each sample of the span, `step` floats apart. */
static Span weigh(const Plan *plan, int channel, int axis, int index, float *weights, size_t step) {
    Window window = window_of(plan, axis, index);
    Span span = span_of(plan, channel, axis, window);
    float share = 1 / window_sum(plan, window);
    for (int at = 0; at < span.count; at++) weights[at * step] = 0;
    for (int k = 0; k < window.count; k++) {
        Tap tap = window_tap(plan, channel, axis, window, k);
        float weight = window_weight(plan, window, k) * share, *to = weights + (tap.at - span.first) * step;
        to[0] += weight * (1 - tap.weight);
        if (tap.weight != 0) to[step] += weight * tap.weight;
    }
    return span;
}

enum { SUMS = 4 };

/* `count` is at least SUMS vectors. The next row of the frame needs `ahead` more rows, which are fetched meanwhile. */
INLINE void sum_rows(float *to, const unsigned char *top, long long row_step, const float *weights, int rows, int ahead,
                     int count, int type, int step) {
    for (ptrdiff_t at = 0; at < count; at += SUMS * LANES) {
        if (at > count - SUMS * LANES) at = count - SUMS * LANES;
        Floats sums[SUMS] = {{0}};
        const unsigned char *from = top + at * step;
        for (int row = 0; row < rows; row++, from += row_step) {
            if (type == FLOAT32 && weights[row] == 0) continue;
            _Pragma("GCC unroll 4") for (int part = 0; part < SUMS; part++)
                sums[part] += load_samples(from + part * LANES * step, type, step) * weights[row];
        }
        for (int row = 0; row < ahead; row++) __builtin_prefetch(from + row * row_step, 0, 2);
        _Pragma("GCC unroll 4") for (int part = 0; part < SUMS; part++) store_floats(to + at + part * LANES, sums[part]);
    }
}

TARGET static void filter_line(const Plan *plan, const Filter *filter, const Line *line, int channel, int row) {
    Plane plane = line->plane;
    Span span = weigh(plan, channel, DOWN, row, filter->down, 1);
    int type = plan->sample_type, count = line->count - (plane.step != bytes_of(type));
    int ahead = plan->mirrored[DOWN] ? 0 : span.count / (plan->cubic ? 4 : 2) + 1;
    const unsigned char *top = plane.data + span.first * plane.row_step + line->first * plane.step;
#define SUM_IF(TYPE, STEP) \
    if (type == TYPE && plane.step == STEP) \
    sum_rows(line->values, top, plane.row_step, filter->down, span.count, ahead, count, TYPE, STEP)
    if (count < SUMS * LANES || plan->swapped || is_mosaic_green(plan, channel)) count = 0;
    else SUM_IF(UINT8, 1);
    else SUM_IF(UINT8, 2);
    else SUM_IF(UINT8, 4);
    else SUM_IF(UINT16, 2);
    else SUM_IF(UINT16, 4);
    else SUM_IF(FLOAT32, 4);
    else count = 0;
    Line rest = {.plane = plane, .first = line->first + count, .count = line->count - count, .values = filter->spare};
    float *restrict to = line->values + count;
    memset(to, 0, rest.count * sizeof *to);
    for (int y = 0; y < span.count && rest.count; y++) {
        float weight = filter->down[y];
        if (weight == 0) continue;
        fill_line(plan, &rest, channel, (Tap){span.first + y, 0}, (Tap){span.first + y + 1, 0});
        for (int at = 0; at < rest.count; at++) to[at] += rest.values[at] * weight;
    }
}

/* A sample that has no weight is left out, since it may be NaN or infinite. */
INLINE Floats weighed(Floats samples, Floats weights) { return (Floats)((weights != 0) & (Ints)samples) * weights; }

INLINE Floats filter_samples(const Filter *filter, const Line *line, int x) {
    Floats sum = {0};
    for (int tap = 0; tap < filter->across; tap += 4) {
        Floats samples[4];
        for (int n = 0; n < 4; n++) samples[n] = load_groups(line->values + tap, line->at + x + n);
        transpose_groups(samples);
        for (int n = 0; n < 4; n++)
            sum += weighed(samples[n], (Floats)load_ints(line->weights + (size_t)(tap + n) * filter->width + x));
    }
    return sum;
}

INLINE void filter_pixels(const Filter *filter, const Line *line, int pixel, int x, Floats samples[3]) {
    Floats sums[4] = {{0}};
    for (int tap = 0; tap < filter->across; tap++) {
        Floats weights = (Floats)load_ints(line->weights + (size_t)tap * filter->width + x);
#define ADD(n) \
    sums[n] += weighed(load_groups(line->values + tap * pixel, line->at + x + n), SHUFFLE(weights, weights, n, n, n, n))
        ADD(0), ADD(1), ADD(2), ADD(3);
    }
    transpose_groups(sums);
    for (int channel = 0; channel < 3; channel++) samples[channel] = sums[channel];
}
