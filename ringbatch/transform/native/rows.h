/* `convert_pixel` on vectors, as the function CONVERT. It is compiled once for each set of instructions.

   For each row of the frame, rows of the image are blended into a line of floats. The row's pixels are picked from that
   line, coloured and cast into a staged row, which is copied to the frame. Both stay in the cache. If the frame's axes
   are swapped, a band of rows is staged as floats, and then written as columns.
*/
#include <stdlib.h>

#include "lines.h"
#include "filters.h"

typedef struct {
    /* Where R, G and B lie side by side, one line holds them all: `pixel` samples a pixel, and red at `red`. */
    int line_count, pixel, red;
    Line lines[3];
    Filter filters[3];
    int staged_type, band_rows;
    size_t row_room; /* From one row of a band to the next. */
    unsigned char *bands[3], *staged[3], *bars[3];
} Work;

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
INLINE void stage(const Plan *whole, const Work *shared, bool filters) {
    const Plan plan = *whole;
    const Work work = *shared;
    int item = bytes_of(work.staged_type);
    for (int x = 0; x < plan.target_size[ACROSS]; x += LANES) {
        Floats color[3];
#define RESULT(line, plane) (Floats)load_ints(work.filters[line].result + (plane) * work.filters[line].width + x)
#define PICK(channel) (filters ? RESULT(channel, 0) : pick(&work.lines[channel], x))
        if (work.pixel > 1) {
            if (filters) color[0] = RESULT(0, 0), color[1] = RESULT(0, 1), color[2] = RESULT(0, 2);
            else pick_pixels(&work.lines[0], work.pixel, x, color);
            if (work.red) {
                Floats blue = color[0];
                color[0] = color[2], color[2] = blue;
            }
        } else {
            color[0] = color[1] = color[2] = PICK(0);
            if (plan.kind != GREY) color[1] = PICK(1), color[2] = PICK(2);
        }
        if (filters && overshoots(&plan))
            for (int channel = 0; channel < 3; channel++) color[channel] = clamp(color[channel], plan.white);
        if (plan.kind == YUV) {
            Floats luma = color[0], u = color[1], v = color[2];
            for (int channel = 0; channel < 3; channel++) {
                const float *weights = plan.to_rgb[channel];
                color[channel] = clamp(luma * weights[0] + u * weights[1] + v * weights[2] + weights[3], plan.white);
            }
        }
        if (plan.channels == 1 && plan.kind != GREY) color[0] = LUMA(color[0], color[1], color[2]);
#define STAGE(channel) \
    store_vector(work.staged_type, work.staged[channel] + (size_t)(plan.target_start[ACROSS] + x) * item, \
                 color[channel] * plan.gain[channel] + plan.offset[channel])
        STAGE(0);
        if (plan.channels == 3) STAGE(1), STAGE(2);
    }
}

TARGET static void stage_picked(const Plan *plan, const Work *work) { stage(plan, work, false); }
TARGET static void stage_filtered(const Plan *plan, const Work *work) { stage(plan, work, true); }

TARGET static void copy_row(unsigned char *to, const unsigned char *from, size_t bytes, bool streaming) {
    size_t done = 0, head = -(uintptr_t)to % CACHE_LINE;
    if (streaming && head < bytes) {
        if (head) memcpy(to, from, head);
        for (done = head; done + CACHE_LINE <= bytes; done += CACHE_LINE) stream_line(to + done, from + done);
    }
    if (done < bytes) memcpy(to + done, from + done, bytes - done);
}

/* Each column of a band becomes a piece of one of the frame's rows. Memory takes long pieces faster than short ones. */
enum { BAND_ROWS = 64 };

INLINE void store_columns(const Job *job, const Work *work, int channel, int first, int rows, bool streaming,
                          int type) {
    const Plan *plan = &job->plan;
    int item = bytes_of(type), width = plan->frame_size[ACROSS], starts[BAND_ROWS];
    const float *band = (const float *)work->bands[channel];
    unsigned char *to = frame_row(job, channel, first);
    long long step = job->out.step;
    bool whole_lines = streaming && ((uintptr_t)to | step | rows * item) % CACHE_LINE == 0;
    bool is_bar =
        first + rows <= plan->target_start[DOWN] || first >= plan->target_start[DOWN] + plan->target_size[DOWN];
    _Alignas(CACHE_LINE) unsigned char pieces[4][BAND_ROWS * sizeof(float)];
    for (int row = 0; row < BAND_ROWS; row++) starts[row] = row * (int)(work->row_room / sizeof *band);
    for (int x = 0; x < width; x += 4) {
        for (int row = 0; row < rows && !(is_bar && x); row += LANES) {
            Floats columns[4];
            for (int n = 0; n < 4; n++) columns[n] = load_groups(band + x, starts + row + n);
            transpose_groups(columns);
            for (int n = 0; n < 4; n++) store_vector(type, pieces[n] + row * item, columns[n]);
        }
        for (int n = 0; n < 4 && x + n < width; n++, to += step) {
            if (!whole_lines) memcpy(to, pieces[n], (size_t)rows * item);
            else for (int done = 0; done < rows * item; done += CACHE_LINE) stream_line(to + done, pieces[n] + done);
        }
    }
}

TARGET static void store_band(const Job *job, const Work *work, int channel, int first, int rows, bool streaming) {
    int type = job->plan.frame_type;
    if (type == FLOAT32) store_columns(job, work, channel, first, rows, streaming, FLOAT32);
    else if (type == UINT8) store_columns(job, work, channel, first, rows, streaming, UINT8);
    else store_columns(job, work, channel, first, rows, streaming, type);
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

/* The samples of a channel's own plane that the target's pixel `x` is made from. */
static Span columns_of(const Plan *plan, int channel, int x) {
    if (is_filtered(plan)) return span_of(plan, channel, ACROSS, window_of(plan, ACROSS, x));
    Tap tap = channel_tap(plan, channel, ACROSS, image_tap(plan, ACROSS, x));
    return (Span){tap.at, 1 + (tap.weight != 0)};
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
        int right = plan->target_size[ACROSS] - 1, mirrored = plan->mirrored[ACROSS];
        Span first = columns_of(plan, channel, mirrored ? right : 0),
             last = columns_of(plan, channel, mirrored ? 0 : right);
        line->plane = packed ? (Plane){in[work->red].data, in[0].row_step, item} : channel_plane(job, channel);
        line->first = first.first * work->pixel;
        line->count = (last.first + last.count - 1 - first.first) * work->pixel + (packed ? 3 : 1);
    }
}

/* Room for `count` values of up to four bytes, and for four vectors that start at any of them. */
static size_t room(size_t count) { return (count * 4 / CACHE_LINE + 5) * CACHE_LINE; }

static void *take(unsigned char *memory, size_t *used, size_t bytes) {
    *used += bytes;
    return memory ? memory + *used - bytes : NULL;
}

/* Gives the size of all of `work`'s arrays, which lie in `memory` if there is any. */
static size_t lay_out(const Plan *plan, Work *work, unsigned char *memory) {
    size_t used = 0, width = padded(plan->target_size[ACROSS], LANES);
    for (int index = 0; index < work->line_count; index++) {
        Line *line = &work->lines[index];
        Filter *filter = &work->filters[index];
        size_t taps = filter->taps,
               values = taps ? (line->count + taps * work->pixel + 4) * LANES : (size_t)line->count;
        line->values = take(memory, &used, room(values));
        line->weights = take(memory, &used, room(width * (taps ? taps : 1)));
        line->at = take(memory, &used, room(width));
        if (!taps) continue;
        filter->tap_counts = take(memory, &used, room(width / 4));
        filter->strip_numbers = take(memory, &used, room(filter->strip_count));
        filter->strips = take(memory, &used, room((size_t)filter->strip_count * LANES * filter->planes * width));
        filter->down = take(memory, &used, room(most_taps(plan, DOWN)));
        filter->result = take(memory, &used, room(filter->planes * width));
    }
    for (int channel = 0; channel < plan->channels; channel++) {
        work->bars[channel] = take(memory, &used, work->row_room);
        work->bands[channel] = take(memory, &used, work->band_rows * work->row_room);
    }
    return used;
}

/* The lanes past the target's last pixel repeat its place, and have no weight. */
static void place_pixels(const Plan *plan, Work *work) {
    for (int x = 0; x < padded(plan->target_size[ACROSS], LANES); x++) {
        bool inside = x < plan->target_size[ACROSS];
        Tap in_image = inside ? image_tap(plan, ACROSS, x) : (Tap){0, 0};
        for (int channel = 0; channel < work->line_count; channel++) {
            Line *line = &work->lines[channel];
            if (!inside) {
                line->at[x] = line->at[x - 1];
                continue;
            }
            Tap tap = channel_tap(plan, channel, ACROSS, in_image);
            if (is_filtered(plan)) {
                Filter *filter = &work->filters[channel];
                Span span = weigh(plan, channel, ACROSS, x, line->weights + (size_t)x * filter->taps);
                if (span.count > filter->tap_counts[x / 4]) filter->tap_counts[x / 4] = span.count;
                tap.at = span.first;
            } else {
                line->weights[x] = tap.weight;
            }
            line->at[x] = tap.at * work->pixel - line->first;
            int reach = abs(line->at[x] - line->at[x - x % LANES]) + 1;
            if (reach > line->reach) line->reach = reach;
        }
    }
}

/* Gives the one allocation that holds all of `work`'s arrays. */
static void *prepare(const Job *job, Work *work, bool in_bands) {
    const Plan *plan = &job->plan;
    int width = plan->frame_size[ACROSS];
    plan_lines(job, work);
    for (int channel = 0; is_filtered(plan) && channel < work->line_count; channel++)
        work->filters[channel] = planned_filter(plan, channel, work->pixel > 1 ? 3 : 1);
    work->staged_type = in_bands ? FLOAT32 : plan->frame_type;
    work->band_rows = in_bands ? BAND_ROWS : 1;
    work->row_room = room(width);
    unsigned char *allocation = calloc(CACHE_LINE + lay_out(plan, work, NULL), 1);
    if (!allocation) return NULL;
    lay_out(plan, work, allocation + -(uintptr_t)allocation % CACHE_LINE);
    place_pixels(plan, work);
    size_t item = bytes_of(work->staged_type);
    for (int channel = 0; channel < plan->channels; channel++) {
        unsigned char *bar = work->bars[channel];
        for (int x = 0; x < width; x++) store(work->staged_type, bar + x * item, plan->fill[channel]);
        for (int row = 0; row < work->band_rows; row++)
            memcpy(work->bands[channel] + row * work->row_room, bar, width * item);
    }
    return allocation;
}

TARGET static void stage_row(const Plan *plan, Work *work, int row) {
    if (is_filtered(plan)) {
        for (int channel = 0; channel < work->line_count; channel++)
            filter_line(plan, &work->filters[channel], &work->lines[channel], channel, work->pixel, row);
        stage_filtered(plan, work);
        return;
    }
    Tap tap = image_tap(plan, DOWN, row), next = image_tap(plan, DOWN, row + 1);
    for (int channel = 0; channel < work->line_count; channel++)
        fill_line(plan, &work->lines[channel], channel, channel_tap(plan, channel, DOWN, tap),
                  channel_tap(plan, channel, DOWN, next));
    stage_picked(plan, work);
}

TARGET bool CONVERT(const Job *job, bool streaming) {
    const Plan *plan = &job->plan;
    bool in_bands = job->out.step != bytes_of(plan->frame_type);
    if (in_bands && job->out.row_step != bytes_of(plan->frame_type)) return convert_each_pixel(job, streaming);
    Work work = {0};
    void *allocation = prepare(job, &work, in_bands);
    if (!allocation) return false;
    size_t item = bytes_of(work.staged_type), row_bytes = plan->frame_size[ACROSS] * item;
    size_t right_bar = (plan->target_start[ACROSS] + plan->target_size[ACROSS]) * item;
    for (int y = 0; y < plan->frame_size[DOWN]; y++) {
        int row = y - plan->target_start[DOWN], in_band = y % work.band_rows;
        bool inside = row >= 0 && row < plan->target_size[DOWN];
        if (streaming && y % ROWS_LOOKED_UP == 0) look_up_rows(job, y, row_bytes);
        for (int channel = 0; channel < plan->channels; channel++)
            work.staged[channel] = work.bands[channel] + in_band * work.row_room;
        if (inside) stage_row(plan, &work, row);
        for (int channel = 0; channel < plan->channels; channel++) {
            unsigned char *staged = work.staged[channel], *bar = work.bars[channel];
            /* The last vector may have run into the bar. */
            if (inside && right_bar < row_bytes) memcpy(staged + right_bar, bar, LANES * item);
            if (!in_bands) {
                copy_row(frame_row(job, channel, y), inside ? staged : bar, row_bytes, streaming);
                continue;
            }
            if (row >= plan->target_size[DOWN] && row - work.band_rows < plan->target_size[DOWN])
                memcpy(staged, bar, row_bytes);
            if (in_band == work.band_rows - 1 || y == plan->frame_size[DOWN] - 1)
                store_band(job, &work, channel, y - in_band, in_band + 1, streaming);
        }
    }
    finish_streaming();
    free(allocation);
    return true;
}
