/* Runs random jobs on every kernel, with each plane and frame against a page that can't be touched, and compares. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "kernels.h"

/* A multiple of any page size, and room for the largest plane. */
enum { AREA = 1 << 17 };
enum { FRAME = 3, AREAS };
static unsigned char *areas[AREAS];

static int below(int count) { return rand() % count; }

static unsigned char *at_an_edge(int area, size_t bytes) { return areas[area] + (below(3) ? AREA - bytes : 0); }

/* `samples` a row, of which `step` lead from one pixel to the next. The last row has no padding. */
static Plane random_plane(int area, int type, int rows, int samples, int step) {
    int item = bytes_of(type), row_step = (samples + below(2) * below(9)) * item;
    int bytes = (rows - 1) * row_step + samples * item;
    unsigned char *data = at_an_edge(area, bytes);
    for (int at = 0; at < bytes; at += item) store(type, data + at, (float)below(type == UINT8 ? 256 : 1024));
    if (below(8)) return (Plane){data, row_step, step * item};
    return (Plane){data + (rows - 1) * row_step, -row_step, step * item};
}

static Plane shifted(Plane plane, int bytes, int wider) {
    return (Plane){plane.data + bytes, plane.row_step, plane.step * wider};
}

static void random_image(Job *job) {
    Plan *plan = &job->plan;
    int type = plan->sample_type, item = bytes_of(type), rows = plan->size[DOWN], columns = plan->size[ACROSS];
    int packing = below(3), first = below(2);
    if (plan->kind == RGB && packing) {
        Plane pixels = random_plane(0, type, rows, columns * (2 + packing), 2 + packing);
        for (int channel = 0; channel < 3; channel++)
            job->in[channel] = shifted(pixels, (first ? channel : 2 - channel) * item, 1);
    } else if (plan->kind == YUV && packing == 2 && columns % 2 == 0) {
        Plane pairs = random_plane(0, type, rows, 2 * columns, 2);
        plan->halved[ACROSS] = 1;
        job->in[0] = shifted(pairs, first * item, 1);
        job->in[1] = shifted(pairs, (1 - first) * item, 2), job->in[2] = shifted(pairs, (3 - first) * item, 2);
    } else {
        job->in[0] = random_plane(0, type, rows, columns, 1);
        if (plan->kind == YUV) plan->halved[DOWN] = below(2), plan->halved[ACROSS] = below(2);
        rows = (rows + plan->halved[DOWN]) >> plan->halved[DOWN];
        columns = (columns + plan->halved[ACROSS]) >> plan->halved[ACROSS];
        Plane both = random_plane(1, type, rows, packing ? 2 * columns : columns, packing ? 2 : 1);
        job->in[1] = shifted(both, packing ? first * item : 0, 1);
        job->in[2] = packing ? shifted(both, (1 - first) * item, 1) : random_plane(2, type, rows, columns, 1);
    }
}

static void random_box(int size[2], int start[2], int box[2], int least) {
    for (int axis = 0; axis < 2; axis++) {
        size[axis] = least + below(axis == DOWN ? 20 : below(4) ? 150 : 3);
        start[axis] = below(3) ? 0 : below(size[axis]);
        box[axis] = size[axis] - start[axis] - (below(3) ? 0 : below(size[axis] - start[axis]));
    }
}

static Job random_job(void) {
    Job job = {.plan = {
        .white = 255,
        .to_rgb = {{1.2f, 0, 1.6f, -223}, {1.2f, -0.4f, -0.8f, 136}, {1.2f, 2, 0, -277}},
        .gain = {1, 0.5f, 90}, .offset = {0, -20, 3}, .fill = {114, 0, 7},
    }};
    Plan *plan = &job.plan;
    plan->kind = below(4), plan->sample_type = below(3), plan->frame_type = below(5), plan->nearest = !below(4);
    plan->channels = below(4) ? 3 : 1, plan->reversed = plan->channels == 3 && below(2);
    plan->red_site[DOWN] = below(2), plan->red_site[ACROSS] = below(2);
    random_box(plan->size, plan->source_start, plan->source_size, plan->kind == BAYER ? 2 : 1);
    random_box(plan->frame_size, plan->target_start, plan->target_size, 1);
    plan->cubic = !plan->nearest && !below(3), plan->antialias = !plan->nearest && !below(3);
    for (int axis = 0; axis < 2; axis++) {
        int more = below(2) * below(20);
        plan->resized[axis] = plan->target_size[axis] + more, plan->skip[axis] = below(more + 1);
        plan->mirrored[axis] = !below(3);
    }
    random_image(&job);
    int item = bytes_of(plan->frame_type), *size = plan->frame_size;
    job.out = below(3) ? (Plane){NULL, item * size[ACROSS], item} : (Plane){NULL, item, item * size[DOWN]};
    job.channel_step = item * size[DOWN] * size[ACROSS];
    return job;
}

/* A filter's sums are rounded in another order on vectors. Near zero, 16-bit floats are too fine to compare so. */
static bool are_close(const Job *job, unsigned char *expected, size_t bytes) {
    int type = job->plan.frame_type, item = bytes_of(type);
    Plan as_samples = {.sample_type = type};
    Plane one = {expected, 0, item}, other = {job->out.data, 0, item};
    for (int at = 0; type <= FLOAT32 && at < (int)bytes / item; at++) {
        float difference = sample(&as_samples, one, 0, at) - sample(&as_samples, other, 0, at);
        float most = rounds_as_pillow(&job->plan) ? 2 * job->plan.gain[2] + 1 : 1;
        if (!(difference <= most && difference >= -most)) return false;
    }
    return true;
}

int main(int count, char **arguments) {
    static unsigned char expected[AREA];
    Kernel kernels[MAX_KERNELS];
    int kernel_count = list_kernels(kernels), jobs = count > 1 ? atoi(arguments[1]) : 1;
    for (int area = 0; area < AREAS; area++) {
        areas[area] = (unsigned char *)mmap(NULL, 3 * AREA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + AREA;
        if (mprotect(areas[area], AREA, PROT_READ | PROT_WRITE)) return perror("mprotect"), 1;
    }
    for (int number = 0; number < jobs; number++) {
        Job job = random_job();
        size_t bytes = job.plan.channels * job.channel_step;
        for (int kernel = kernel_count - 1; kernel >= 0; kernel--) {
            job.out.data = memset(at_an_edge(FRAME, bytes), kernel, bytes);
            if (!kernels[kernel].convert(&job, below(2))) return perror("convert"), 1;
            if (kernel == kernel_count - 1) memcpy(expected, job.out.data, bytes);
            if (is_filtered(&job.plan) ? !are_close(&job, expected, bytes) : memcmp(expected, job.out.data, bytes))
                return fprintf(stderr, "job %d differs on %s\n", number, kernels[kernel].name), 1;
        }
    }
    printf("%d jobs agree on", jobs);
    for (int kernel = 0; kernel < kernel_count; kernel++) printf(" %s", kernels[kernel].name);
    return 0;
}
