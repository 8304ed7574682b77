/* One conversion, and the arithmetic of one of its pixels. This is both C and CUDA, and it includes nothing. */
#ifndef RINGBATCH_PIXEL_CUH
#define RINGBATCH_PIXEL_CUH

#ifdef __CUDACC__
#define SHARED static __device__ __forceinline__
#define COPY_BYTES memcpy
/* Unrolled, so that the job is indexed by constants, and no thread needs a copy of it. */
#define EACH_CHANNEL _Pragma("unroll") for (int channel = 0; channel < 3; channel++)
#else
#define SHARED static inline
#define COPY_BYTES __builtin_memcpy
#define EACH_CHANNEL for (int channel = 0; channel < 3; channel++)
#endif

enum { UINT8, UINT16, FLOAT32, FLOAT16, BFLOAT16 };
enum { GREY, RGB, YUV, BAYER };
enum { DOWN, ACROSS };

/* All that doesn't depend on where the memory is. plan.py packs it. Each pair is the image's rows, then its columns, so
   for a `transposed` frame the job's `out` has its axes swapped. The source is resized, reversed where `mirrored`, and
   from `skip` on it fills the target. */
typedef struct {
    int size[2], source_start[2], source_size[2];
    int frame_size[2], target_start[2], target_size[2];
    int resized[2], skip[2], mirrored[2];
    int halved[2];   /* Of U and V. */
    int red_site[2]; /* In a Bayer pattern's cell. */
    int kind, sample_type, swapped, nearest, cubic, antialias, transposed;
    int frame_type, channels, reversed;
    float white, to_rgb[3][4];
    float gain[3], offset[3], fill[3]; /* For R, G and B, even if the frame has them reversed. */
} Plan;

/* Steps are in bytes, and can be negative. */
typedef struct {
    unsigned char *data;
    long long row_step, step;
} Plane;

/* `in` is R, G and B, or Y, U and V. A grey or Bayer image has only the first. */
typedef struct {
    Plane in[3], out;
    long long channel_step;
    Plan plan;
} Job;

/* A place between two samples. With no weight, the one after `at` may not exist, and must not reach the result. */
typedef struct {
    int at;
    float weight;
} Tap;

#define LUMA(red, green, blue) ((red) * 0.299f + (green) * 0.587f + (blue) * 0.114f)
/* Adding this rounds a float from 0 to 65535 to the nearest even whole number, and leaves that in its low bits. */
#define ROUNDER 8388608.0f

SHARED int bytes_of(int type) { return type == UINT8 ? 1 : type == FLOAT32 ? 4 : 2; }

SHARED unsigned bits_of(float value) {
    unsigned bits;
    COPY_BYTES(&bits, &value, 4);
    return bits;
}

SHARED float float_of(unsigned bits) {
    float value;
    COPY_BYTES(&value, &bits, 4);
    return value;
}

/* The centre of the target's pixel `index`, from the source's start, in steps of 1 / (2 * resized) of a pixel. Whole
   numbers keep it exact at any size. */
SHARED long long centre_of(const Plan *plan, int axis, int index) {
    index += plan->skip[axis];
    return (2LL * (plan->mirrored[axis] ? plan->resized[axis] - 1 - index : index) + 1) * plan->source_size[axis];
}

/* Where that centre lies in the image. Of two pixels that are equally near, it takes the later one in the frame. */
SHARED Tap image_tap(const Plan *plan, int axis, int index) {
    long long count = plan->source_size[axis], unit = 2LL * plan->resized[axis];
    long long place = centre_of(plan, axis, index) - (plan->nearest ? plan->mirrored[axis] : unit / 2);
    if (place < 0) place = 0;
    long long at = place / unit;
    Tap tap = {plan->source_start[axis] + (int)at, 0};
    if (!plan->nearest && at < count - 1) tap.weight = (float)(place - at * unit) / (float)unit;
    return tap;
}

/* A Bayer image's red and blue are each read as a plane of half the size, which starts at this row or column. */
SHARED int first_site(const Plan *plan, int channel, int axis) { return plan->red_site[axis] ^ (channel == 2); }

SHARED Plane channel_plane(const Job *job, int channel) {
    if (job->plan.kind != BAYER) return job->in[channel];
    Plane plane = job->in[0];
    if (channel != 1) {
        plane.data += first_site(&job->plan, channel, DOWN) * plane.row_step;
        plane.data += first_site(&job->plan, channel, ACROSS) * plane.step;
        plane.row_step *= 2, plane.step *= 2;
    }
    return plane;
}

/* The same place in a channel's own plane. The result is as if that plane had first been brought to full size. */
SHARED Tap channel_tap(const Plan *plan, int channel, int axis, Tap tap) {
    if (plan->kind == YUV && channel && plan->halved[axis]) {
        tap.weight = tap.at & 1 ? tap.weight : 0;
        tap.at >>= 1;
    } else if (plan->kind == BAYER && channel != 1) {
        int first = first_site(plan, channel, axis), from_first = tap.at - first;
        int last = (plan->size[axis] - 1 - first) >> 1;
        tap.at = from_first < 0 ? 0 : from_first >> 1;
        tap.weight = from_first < 0 || tap.at == last ? 0 : ((float)(from_first & 1) + tap.weight) / 2;
    }
    return tap;
}

SHARED float sample(const Plan *plan, Plane plane, int y, int x) {
    const unsigned char *at = plane.data + y * plane.row_step + x * plane.step;
    if (plan->sample_type == UINT8) return at[0];
#ifdef __CUDACC__ /* A tensor's samples are aligned, and in the machine's order. */
    return plan->sample_type == UINT16 ? *(const unsigned short *)at : *(const float *)at;
#else
    int count = bytes_of(plan->sample_type);
    unsigned bits = 0;
    for (int byte = 0; byte < count; byte++) bits = bits << 8 | at[plan->swapped ? byte : count - 1 - byte];
    return plan->sample_type == UINT16 ? (float)bits : float_of(bits);
#endif
}

SHARED int before(int at) { return at ? at - 1 : 1; }
SHARED int after(int at, int count) { return at + 1 < count ? at + 1 : at - 1; }
SHARED int is_green_site(const Plan *plan, int y, int x) { return (y ^ x ^ plan->red_site[0] ^ plan->red_site[1]) & 1; }
SHARED int is_mosaic_green(const Plan *plan, int channel) { return plan->kind == BAYER && channel == 1; }

/* Where a Bayer image has no green, it is the mean of the four neighbours. Edges are mirrored. */
SHARED float channel_sample(const Plan *plan, Plane plane, int channel, int y, int x) {
    if (!is_mosaic_green(plan, channel) || is_green_site(plan, y, x)) return sample(plan, plane, y, x);
    float beside = sample(plan, plane, y, before(x)) + sample(plan, plane, y, after(x, plan->size[ACROSS]));
    return (beside + sample(plan, plane, before(y), x) + sample(plan, plane, after(y, plan->size[DOWN]), x)) / 4;
}

SHARED float between_rows(const Plan *plan, Plane plane, int channel, Tap y, int x) {
    float upper = channel_sample(plan, plane, channel, y.at, x);
    if (y.weight == 0) return upper;
    return upper * (1 - y.weight) + channel_sample(plan, plane, channel, y.at + 1, x) * y.weight;
}

SHARED float between(const Plan *plan, Plane plane, int channel, Tap y, Tap x) {
    float left = between_rows(plan, plane, channel, y, x.at);
    if (x.weight == 0) return left;
    return left * (1 - x.weight) + between_rows(plan, plane, channel, y, x.at + 1) * x.weight;
}

SHARED float resampled(const Job *job, int channel, Tap y, Tap x) {
    const Plan *plan = &job->plan;
    return between(plan, channel_plane(job, channel), channel, channel_tap(plan, channel, DOWN, y),
                   channel_tap(plan, channel, ACROSS, x));
}

SHARED int is_filtered(const Plan *plan) { return plan->cubic | plan->antialias; }
SHARED int overshoots(const Plan *plan) { return plan->cubic && plan->kind != YUV && plan->sample_type != FLOAT32; }

/* Pillow rounds to whole grey levels after each of its two passes. A classifier can tell if that is left out. */
SHARED int rounds_as_pillow(const Plan *plan) {
    return plan->antialias && plan->sample_type == UINT8 && plan->kind <= RGB;
}

/* The source's pixels under a filter, and the first one's distance from its centre, in the filter's own units. */
typedef struct {
    int first, count;
    float distance, step;
} Window;

/* The filter's unit in the steps of `centre_of`. Antialiasing widens it by as much as the image shrinks. */
SHARED long long filter_unit(const Plan *plan, int axis) {
    int shrinks = plan->antialias && plan->source_size[axis] > plan->resized[axis];
    return 2LL * (shrinks ? plan->source_size[axis] : plan->resized[axis]);
}

SHARED int most_taps(const Plan *plan, int axis) {
    long long taps = (1 + plan->cubic) * filter_unit(plan, axis) / plan->resized[axis] + 1;
    return taps > plan->source_size[axis] + 4 ? plan->source_size[axis] + 4 : (int)taps;
}

/* With antialiasing it ends at the source's edge, as in Pillow. Without, it goes on, and the edge is repeated. */
SHARED Window window_of(const Plan *plan, int axis, int index) {
    long long half = plan->resized[axis], unit = filter_unit(plan, axis), centre = centre_of(plan, axis, index);
    long long reach = (1 + plan->cubic) * unit;
    long long first = (centre - reach + 5 * half) / (2 * half) - 2, end = (centre + reach + half) / (2 * half);
    if (plan->antialias && first < 0) first = 0;
    if (plan->antialias && end > plan->source_size[axis]) end = plan->source_size[axis];
    Window window = {(int)first, (int)(end - first), (float)((2 * first + 1) * half - centre) / (float)unit,
                     (float)(2 * half) / (float)unit};
    return window;
}

/* Pillow's cubic has a = -0.5. That of OpenCV, and of torch without antialiasing, has -0.75. */
SHARED float window_weight(const Plan *plan, Window window, int k) {
    float x = window.distance + (float)k * window.step, a = plan->antialias ? -0.5f : -0.75f;
    x = x < 0 ? -x : x;
    if (!plan->cubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

SHARED float window_sum(const Plan *plan, Window window) {
    float sum = 0;
    for (int k = 0; k < window.count; k++) sum += window_weight(plan, window, k);
    return sum;
}

SHARED Tap window_tap(const Plan *plan, int channel, int axis, Window window, int k) {
    int at = window.first + k, last = plan->source_size[axis] - 1;
    Tap tap = {plan->source_start[axis] + (at < 0 ? 0 : at > last ? last : at), 0};
    return channel_tap(plan, channel, axis, tap);
}

/* NaN becomes 0. */
SHARED float clamped(float value, float most) { return value > 0 ? (value < most ? value : most) : 0; }

SHARED float after_pass(const Plan *plan, float value) {
    return rounds_as_pillow(plan) ? (float)(int)(clamped(value, 255) + 0.5f) : value;
}

/* A sample that has no weight is left out, since it may be NaN or infinite. */
SHARED float filtered(const Job *job, int channel, Window down, Window across) {
    const Plan *plan = &job->plan;
    Plane plane = channel_plane(job, channel);
    float sum = 0, row_sum = window_sum(plan, across);
    for (int row = 0; row < down.count; row++) {
        float row_weight = window_weight(plan, down, row), in_row = 0;
        Tap y = window_tap(plan, channel, DOWN, down, row);
        for (int column = 0; row_weight != 0 && column < across.count; column++) {
            float weight = window_weight(plan, across, column);
            if (weight != 0)
                in_row += weight * between(plan, plane, channel, y, window_tap(plan, channel, ACROSS, across, column));
        }
        sum += row_weight * after_pass(plan, in_row / row_sum);
    }
    return after_pass(plan, sum / window_sum(plan, down));
}

SHARED unsigned float16_bits(float value) {
    unsigned sign = bits_of(value) >> 16 & 0x8000, size = bits_of(value) & 0x7fffffff;
    if (size > 0x7f800000) return sign | 0x7e00;
    if (size >= bits_of(65520.0f)) return sign | 0x7c00;
    /* Below 2^-14 it counts steps of 2^-24. */
    if (size < 0x38800000) return sign | (bits_of(float_of(size) * 16777216.0f + ROUNDER) & 0x7ff);
    return sign | (size - ((127u - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

SHARED void store(int type, unsigned char *at, float value) {
    unsigned bits = bits_of(value);
    if (type == FLOAT16) bits = float16_bits(value);
    if (type == BFLOAT16) bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    if (type == UINT8 || type == UINT16) bits = bits_of(clamped(value, type == UINT8 ? 255.0f : 65535.0f) + ROUNDER);
    if (type == UINT8) *at = (unsigned char)bits;
    else if (type == FLOAT32) *(float *)at = value;
    else *(unsigned short *)at = (unsigned short)bits;
}

SHARED unsigned char *frame_row(const Job *job, int channel, int y) {
    return job->out.data + (job->plan.reversed ? 2 - channel : channel) * job->channel_step + y * job->out.row_step;
}

/* Writes every channel of the frame's pixel at row `y` and column `x`. */
SHARED void convert_pixel(const Job *job, int y, int x) {
    const Plan *plan = &job->plan;
    int row = y - plan->target_start[DOWN], column = x - plan->target_start[ACROSS];
    int inside = row >= 0 && row < plan->target_size[DOWN] && column >= 0 && column < plan->target_size[ACROSS];
    float color[3] = {0, 0, 0};
    if (inside) {
        if (is_filtered(plan)) {
            Window down = window_of(plan, DOWN, row), across = window_of(plan, ACROSS, column);
            EACH_CHANNEL
                color[channel] = channel && plan->kind == GREY ? color[0] : filtered(job, channel, down, across);
            if (overshoots(plan)) EACH_CHANNEL color[channel] = clamped(color[channel], plan->white);
        } else {
            Tap down = image_tap(plan, DOWN, row), across = image_tap(plan, ACROSS, column);
            EACH_CHANNEL
                color[channel] = channel && plan->kind == GREY ? color[0] : resampled(job, channel, down, across);
        }
        float luma = color[0], u = color[1], v = color[2];
        if (plan->kind == YUV) EACH_CHANNEL {
            const float *weights = plan->to_rgb[channel];
            color[channel] = clamped(luma * weights[0] + u * weights[1] + v * weights[2] + weights[3], plan->white);
        }
        if (plan->channels == 1 && plan->kind != GREY) color[0] = LUMA(color[0], color[1], color[2]);
    }
    EACH_CHANNEL {
        if (channel >= plan->channels) break;
        float value = inside ? color[channel] * plan->gain[channel] + plan->offset[channel] : plan->fill[channel];
        store(plan->frame_type, frame_row(job, channel, y) + x * job->out.step, value);
    }
}

#endif
