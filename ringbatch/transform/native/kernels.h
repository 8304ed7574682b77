/* The ways to do a job on the host. None needs Python. */
#ifndef RINGBATCH_KERNELS_H
#define RINGBATCH_KERNELS_H

#include <stdbool.h>

#include "../pixel.cuh"

/* With `streaming`, stores pass the cache by, where the CPU can do that. False means that memory ran out. */
typedef bool Convert(const Job *job, bool streaming);

typedef struct {
    const char *name;
    Convert *convert;
} Kernel;

enum { MAX_KERNELS = 4 };

/* Lists those that this CPU can run, the fastest first, and gives their number. The last is the GPU's arithmetic. */
int list_kernels(Kernel kernels[MAX_KERNELS]);

Convert convert_avx512, convert_avx2, convert_128, convert_each_pixel;

#endif
