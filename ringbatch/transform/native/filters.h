/* For filters with any number of taps: cubic, and all antialiasing. As in Pillow, the first pass runs along rows.

   LANES rows of the image are a strip. With its axes swapped, each vector is one column, so a tap is one plain load.
*/

/* One channel's filter, or that of R, G and B if they lie side by side. Each row has `planes` times `width` floats. */
typedef struct {
    int planes, width;
    int taps;            /* Room for each pixel's weights across. The unused ones are zero. */
    int *tap_counts;     /* The most of each four pixels. */
    int top, bottom;     /* The rows of the image that the frame needs. */
    int strip_count;     /* How many filtered strips are kept, */
    int *strip_numbers;  /* and which, counted from 1. */
    float *strips, *down, *result;
} Filter;

/* The samples that are turned into floats at a time, so that they stay in the nearest cache. */
enum { PIECE = 512 };

static int padded(int count, int to) { return (count + to - 1) / to * to; }

/* The samples of a channel's own plane that a window has. */
typedef struct {
    int first, count;
} Span;

static Span span_of(const Plan *plan, int channel, int axis, Window window) {
    Tap first = window_tap(plan, channel, axis, window, 0),
        last = window_tap(plan, channel, axis, window, window.count - 1);
    return (Span){first.at, last.at + (last.weight != 0) - first.at + 1};
}

/* Writes the weight of each sample of the span. */
static Span weigh(const Plan *plan, int channel, int axis, int index, float *weights) {
    Window window = window_of(plan, axis, index);
    Span span = span_of(plan, channel, axis, window);
    float share = 1 / window_sum(plan, window);
    for (int at = 0; at < span.count; at++) weights[at] = 0;
    for (int k = 0; k < window.count; k++) {
        Tap tap = window_tap(plan, channel, axis, window, k);
        float weight = window_weight(plan, window, k) * share, *to = weights + tap.at - span.first;
        to[0] += weight * (1 - tap.weight);
        if (tap.weight != 0) to[1] += weight * tap.weight;
    }
    return span;
}

static Filter planned_filter(const Plan *plan, int channel, int planes) {
    int last = plan->target_size[DOWN] - 1, mirrored = plan->mirrored[DOWN];
    Span top = span_of(plan, channel, DOWN, window_of(plan, DOWN, mirrored ? last : 0));
    Span bottom = span_of(plan, channel, DOWN, window_of(plan, DOWN, mirrored ? 0 : last));
    return (Filter){.planes = planes,
                    .width = padded(plan->target_size[ACROSS], LANES),
                    .taps = most_taps(plan, ACROSS),
                    .top = top.first,
                    .bottom = bottom.first + bottom.count - 1,
                    .strip_count = most_taps(plan, DOWN) / LANES + 2};
}

INLINE Floats whole_levels(Floats values) {
    return as_floats(__builtin_convertvector(clamp(values, 255) + 0.5f, Ints));
}

/* Past the last row that is needed, a strip repeats that row. */
static int strip_row(const Filter *filter, int y) { return y < filter->bottom ? y : filter->bottom; }

/* As `load_strip`, for whole cache lines of plain bytes, which are swapped four at a time. Returns how many it took. */
INLINE int load_bytes_of_strip(const Filter *filter, const Line *line, int first, int onward) {
    const unsigned char *from[LANES];
    int starts[LANES], done = 0, count = line->count;
    long long ahead = onward * line->plane.row_step;
    float *to = line->values;
    for (int row = 0; row < LANES; row++) {
        from[row] = line->plane.data + strip_row(filter, first + row) * line->plane.row_step + line->first;
        starts[row] = row * CACHE_LINE / 4;
    }
    for (; done + CACHE_LINE <= count; done += CACHE_LINE) {
        float words[LANES * CACHE_LINE / 4];
        for (int row = 0; row < LANES; row++) {
            memcpy(words + row * CACHE_LINE / 4, from[row] + done, CACHE_LINE);
            __builtin_prefetch(from[row] + done + ahead, 0, 2);
        }
        for (int word = 0; word < CACHE_LINE / 4; word += 4) {
            Floats columns[4];
            for (int n = 0; n < 4; n++) columns[n] = load_groups(words + word, starts + n);
            transpose_groups(columns);
            _Pragma("GCC unroll 16") for (int byte = 0; byte < 16; byte++, to += LANES)
                store_floats(to, as_floats((Ints)columns[byte / 4] >> byte % 4 * 8 & 0xff));
        }
    }
    return done;
}

/* Puts the columns of a strip into the line's values. */
TARGET static void load_strip(const Plan *plan, const Filter *filter, const Line *line, int channel, int first) {
    float rows[LANES][PIECE + 4];
    int starts[LANES], onward = plan->mirrored[DOWN] ? -LANES : LANES;
    bool is_bytes = plan->sample_type == UINT8 && line->plane.step == 1 && !is_mosaic_green(plan, channel);
    for (int row = 0; row < LANES; row++) starts[row] = row * (PIECE + 4);
    for (int done = is_bytes ? load_bytes_of_strip(filter, line, first, onward) : 0; done < line->count;
         done += PIECE) {
        int count = line->count - done < PIECE ? line->count - done : PIECE;
        for (int row = 0; row < LANES; row++) {
            Line piece = {.plane = line->plane, .first = line->first + done, .count = count, .values = rows[row]};
            int y = strip_row(filter, first + row);
            fill_line(plan, &piece, channel, (Tap){y, 0}, (Tap){y + onward, 0});
            memset(rows[row] + count, 0, 4 * sizeof(float));
        }
        for (int at = 0; at < count; at += 4) {
            Floats columns[4];
            for (int n = 0; n < 4; n++) columns[n] = load_groups(rows[0] + at, starts + n);
            transpose_groups(columns);
            for (int n = 0; n < 4; n++) store_floats(line->values + (size_t)(done + at + n) * LANES, columns[n]);
        }
    }
}

/* With `has_holes`, a sample that has no weight is left out, since it may be NaN or infinite. */
INLINE void filter_strip(const Filter *filter, const Line *line, int pixel, float *to, int planes, bool rounds,
                         bool has_holes) {
    size_t width = filter->width, taps = filter->taps;
    for (size_t x = 0; x < width; x += 4) {
        Floats sums[3][4] = {{{0}}};
        _Pragma("GCC unroll 2") for (int half = 0; half < 4; half += 2)
            for (int tap = 0; tap < filter->tap_counts[x / 4]; tap++)
                _Pragma("GCC unroll 2") for (int n = half; n < half + 2; n++) {
                    float weight = line->weights[(x + n) * taps + tap];
                    const float *from = line->values + ((size_t)line->at[x + n] + tap * pixel) * LANES;
                    if (has_holes && weight == 0) continue;
                    _Pragma("GCC unroll 3") for (int plane = 0; plane < planes; plane++)
                        sums[plane][n] += (Floats)load_ints(from + plane * LANES) * weight;
                }
        _Pragma("GCC unroll 3") for (int plane = 0; plane < planes; plane++) {
            _Pragma("GCC unroll 4") for (int n = 0; n < 4; n++)
                if (rounds) sums[plane][n] = whole_levels(sums[plane][n]);
            transpose_groups(sums[plane]);
            _Pragma("GCC unroll 16") for (int row = 0; row < LANES; row++)
                memcpy(to + (row * planes + plane) * width + x, (float *)&sums[plane][row % 4] + row / 4 * 4, 16);
        }
    }
}

/* Row `y` of the image, filtered across. */
TARGET static const float *filtered_row(const Plan *plan, const Filter *filter, const Line *line, int channel,
                                        int pixel, int y) {
    int number = (y - filter->top) / LANES, slot = number % filter->strip_count;
    size_t row_floats = (size_t)filter->planes * filter->width;
    float *strip = filter->strips + slot * LANES * row_floats;
    if (filter->strip_numbers[slot] != number + 1) {
        bool rounds = rounds_as_pillow(plan);
        filter->strip_numbers[slot] = number + 1;
        load_strip(plan, filter, line, channel, filter->top + number * LANES);
        if (plan->sample_type == FLOAT32) filter_strip(filter, line, pixel, strip, filter->planes, false, true);
        else if (filter->planes == 3) filter_strip(filter, line, pixel, strip, 3, rounds, false);
        else filter_strip(filter, line, 1, strip, 1, rounds, false);
    }
    return strip + (y - filter->top) % LANES * row_floats;
}

/* Makes the filter's `result` the target's row. */
TARGET static void filter_line(const Plan *plan, const Filter *filter, const Line *line, int channel, int pixel,
                               int row) {
    Span span = weigh(plan, channel, DOWN, row, filter->down);
    float *result = filter->result;
    size_t count = (size_t)filter->planes * filter->width;
    memset(result, 0, count * sizeof *result);
    for (int y = 0; y < span.count; y++) {
        float weight = filter->down[y];
        if (weight == 0) continue;
        const float *from = filtered_row(plan, filter, line, channel, pixel, span.first + y);
        for (size_t at = 0; at < count; at += LANES)
            store_floats(result + at, (Floats)load_ints(result + at) + (Floats)load_ints(from + at) * weight);
    }
    if (!rounds_as_pillow(plan)) return;
    for (size_t at = 0; at < count; at += LANES)
        store_floats(result + at, whole_levels((Floats)load_ints(result + at)));
}
