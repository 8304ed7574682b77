/* `convert_pixel` on vectors, as the function CONVERT. It is compiled once for each set of instructions.

   For each row of the frame, two rows of the image are blended into a line of floats. The row's pixels are picked from
   that line, coloured and cast into a staged row, which is copied to the frame. Both stay in the cache.
*/
#include <stddef.h>
#include <stdlib.h>

enum { CACHE_LINE = 64 };

/* Columns `first` to `first + count` of a channel, and where in them each pixel of the target lies. */
typedef struct {
    Plane plane;
    int first, count;
    int reach; /* From the first to the last of the values that one vector of pixels needs. */
    float *values, *weights;
    int *at;
} Line;

typedef struct {
    /* Where R, G and B lie side by side, one line holds them all: `pixel` samples a pixel, and red at `red`. */
    int line_count, pixel, red;
    Line lines[3];
    unsigned char *staged[3], *bars[3];
} Work;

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
        Ints within = load_ints(at) - at[0];
        return mix(pick_in_window(values + at[0], within), pick_in_window(values + at[0], within + 1), weights);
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
    Floats first = PIXELS(0), second = PIXELS(1), third = PIXELS(2), fourth = PIXELS(3);
    Floats low = SHUFFLE(first, second, 0, 4, 1, 5), high = SHUFFLE(third, fourth, 0, 4, 1, 5);
    samples[0] = SHUFFLE(low, high, 0, 1, 4, 5);
    samples[1] = SHUFFLE(low, high, 2, 3, 6, 7);
    samples[2] = SHUFFLE(SHUFFLE(first, second, 2, 6, 3, 7), SHUFFLE(third, fourth, 2, 6, 3, 7), 0, 1, 4, 5);
}

INLINE void store_vector(int type, unsigned char *to, Floats values) {
    if (type == FLOAT32) store_floats(to, values);
    else if (type == FLOAT16) store_float16(to, values);
    else if (type == UINT8) store_bytes(to, (Ints)(clamp(values, 255) + ROUNDER) & 0xff);
    else if (type == UINT16) store_shorts(to, (Ints)(clamp(values, 65535) + ROUNDER) & 0xffff);
    else {
        Ints bits = choose(values != values, (Ints){0} + 0x7fc00000, (Ints)values);
        store_shorts(to, (bits + 0x7fff + (bits >> 16 & 1)) >> 16 & 0xffff);
    }
}

/* It works on copies, since the compiler must assume that storing bytes changes all that it is pointed to. */
TARGET static void stage_row(const Plan *whole, const Work *shared) {
    const Plan plan = *whole;
    const Work work = *shared;
    int item = bytes_of(plan.frame_type);
    for (int x = 0; x < plan.target_size[ACROSS]; x += LANES) {
        Floats color[3];
        if (work.pixel > 1) {
            pick_pixels(&work.lines[0], work.pixel, x, color);
            if (work.red) {
                Floats blue = color[0];
                color[0] = color[2], color[2] = blue;
            }
        } else {
            color[0] = color[1] = color[2] = pick(&work.lines[0], x);
            if (plan.kind != GREY) color[1] = pick(&work.lines[1], x), color[2] = pick(&work.lines[2], x);
        }
        if (plan.kind == YUV) {
            Floats luma = color[0], u = color[1], v = color[2];
            for (int channel = 0; channel < 3; channel++) {
                const float *weights = plan.to_rgb[channel];
                color[channel] = clamp(luma * weights[0] + u * weights[1] + v * weights[2] + weights[3], plan.white);
            }
        }
        if (plan.channels == 1 && plan.kind != GREY) color[0] = LUMA(color[0], color[1], color[2]);
#define STAGE(channel) \
    store_vector(plan.frame_type, work.staged[channel] + (size_t)(plan.target_start[ACROSS] + x) * item, \
                 color[channel] * plan.gain[channel] + plan.offset[channel])
        STAGE(0);
        if (plan.channels == 3) STAGE(1), STAGE(2);
    }
}

TARGET static void copy_row(unsigned char *to, const unsigned char *from, size_t bytes, bool streaming) {
    size_t done = 0, head = -(uintptr_t)to % CACHE_LINE;
    if (streaming && head < bytes) {
        if (head) memcpy(to, from, head);
        for (done = head; done + CACHE_LINE <= bytes; done += CACHE_LINE) stream_line(to + done, from + done);
    }
    if (done < bytes) memcpy(to + done, from + done, bytes - done);
}

/* A store stalls while its page is looked up. Asked for together, some rows' pages are looked up side by side. */
enum { ROWS_LOOKED_UP = 64, PAGE = 4096 };
static void look_up_rows(const Job *job, int first, size_t row_bytes) {
    int left = job->plan.frame_size[DOWN] - first, rows = left < ROWS_LOOKED_UP ? left : ROWS_LOOKED_UP;
    if (job->out.row_step != (long long)row_bytes) return;
    for (int channel = 0; channel < job->plan.channels; channel++)
        for (size_t at = 0; at < rows * row_bytes; at += PAGE)
            __builtin_prefetch(frame_row(job, channel, first) + at, 0, 0);
}

static void plan_lines(const Job *job, Work *work) {
    const Plan *plan = &job->plan;
    const Plane *in = job->in;
    int item = bytes_of(plan->sample_type);
    intptr_t apart = (intptr_t)in[1].data - (intptr_t)in[0].data;
    bool packed = plan->kind == RGB && (in[0].step == 3 * item || in[0].step == 4 * item) &&
                  (apart == item || apart == -item) && (intptr_t)in[2].data - (intptr_t)in[1].data == apart;
    for (int channel = 1; channel < 3; channel++)
        packed = packed && in[channel].step == in[0].step && in[channel].row_step == in[0].row_step;
    work->line_count = packed || plan->kind == GREY ? 1 : 3;
    work->pixel = packed ? (int)in[0].step / item : 1;
    work->red = packed && apart < 0 ? 2 : 0;
    for (int channel = 0; channel < work->line_count; channel++) {
        Line *line = &work->lines[channel];
        Tap first = channel_tap(plan, channel, ACROSS, image_tap(plan, ACROSS, 0));
        Tap last = channel_tap(plan, channel, ACROSS, image_tap(plan, ACROSS, plan->target_size[ACROSS] - 1));
        line->plane = packed ? (Plane){in[work->red].data, in[0].row_step, item} : channel_plane(job, channel);
        line->first = first.at * work->pixel;
        line->count = (last.at + (last.weight != 0) - first.at) * work->pixel + (packed ? 3 : 1);
    }
}

/* Room for `count` values of up to four bytes, and for four vectors that start at any of them. */
static size_t room(int count) { return ((size_t)count * 4 / CACHE_LINE + 5) * CACHE_LINE; }

static void *take(unsigned char **memory, int count) {
    *memory += room(count);
    return *memory - room(count);
}

/* Gives the one allocation that holds all of `work`'s arrays. */
static void *prepare(const Job *job, Work *work) {
    const Plan *plan = &job->plan;
    int width = plan->frame_size[ACROSS], item = bytes_of(plan->frame_type);
    plan_lines(job, work);
    size_t bytes = CACHE_LINE + 2 * (size_t)(plan->channels + work->line_count) * room(width);
    for (int channel = 0; channel < work->line_count; channel++) bytes += room(work->lines[channel].count);
    unsigned char *allocation = calloc(bytes, 1);
    if (!allocation) return NULL;
    unsigned char *memory = allocation + -(uintptr_t)allocation % CACHE_LINE;
    for (Line *line = work->lines; line < work->lines + work->line_count; line++) {
        line->values = take(&memory, line->count);
        line->weights = take(&memory, width), line->at = take(&memory, width);
    }
    for (int x = 0; x < plan->target_size[ACROSS]; x++) {
        Tap in_image = image_tap(plan, ACROSS, x);
        for (int channel = 0; channel < work->line_count; channel++) {
            Line *line = &work->lines[channel];
            Tap tap = channel_tap(plan, channel, ACROSS, in_image);
            line->at[x] = tap.at * work->pixel - line->first, line->weights[x] = tap.weight;
            int reach = line->at[x] + 1 - line->at[x - x % LANES];
            if (reach > line->reach) line->reach = reach;
        }
    }
    for (int channel = 0; channel < plan->channels; channel++) {
        unsigned char *bar = work->bars[channel] = take(&memory, width);
        for (int x = 0; x < width; x++) store(plan->frame_type, bar + (size_t)x * item, plan->fill[channel]);
        work->staged[channel] = memcpy(take(&memory, width), bar, (size_t)width * item);
    }
    return allocation;
}

TARGET bool CONVERT(const Job *job, bool streaming) {
    const Plan *plan = &job->plan;
    size_t item = bytes_of(plan->frame_type), row_bytes = plan->frame_size[ACROSS] * item;
    size_t right_bar = (plan->target_start[ACROSS] + plan->target_size[ACROSS]) * item;
    if (job->out.step != (long long)item) return convert_each_pixel(job, streaming);
    Work work = {0};
    void *allocation = prepare(job, &work);
    if (!allocation) return false;
    for (int y = 0; y < plan->frame_size[DOWN]; y++) {
        int row = y - plan->target_start[DOWN];
        bool inside = row >= 0 && row < plan->target_size[DOWN];
        if (streaming && y % ROWS_LOOKED_UP == 0) look_up_rows(job, y, row_bytes);
        if (inside) {
            Tap tap = image_tap(plan, DOWN, row), next = image_tap(plan, DOWN, row + 1);
            for (int channel = 0; channel < work.line_count; channel++)
                fill_line(plan, &work.lines[channel], channel, channel_tap(plan, channel, DOWN, tap),
                          channel_tap(plan, channel, DOWN, next));
            stage_row(plan, &work);
        }
        for (int channel = 0; channel < plan->channels; channel++) {
            unsigned char *staged = work.staged[channel], *bar = work.bars[channel];
            /* The last vector may have run into the bar. */
            if (inside && right_bar < row_bytes) memcpy(staged + right_bar, bar, LANES * item);
            copy_row(frame_row(job, channel, y), inside ? staged : bar, row_bytes, streaming);
        }
    }
    finish_streaming();
    free(allocation);
    return true;
}
