/* The conversion on a GPU: one thread for each pixel of the frame. cuda_kernel.py compiles and launches it. */
#include "pixel.cuh"

#ifndef KERNEL
#define KERNEL extern "C" __global__ void
#endif

SHARED void convert_own_pixel(const Job *job) {
    int y = blockIdx.y * blockDim.y + threadIdx.y, x = blockIdx.x * blockDim.x + threadIdx.x;
    if (job->plan.transposed) { /* Neighbouring threads still write neighbouring values. */
        int row = x;
        x = y, y = row;
    }
    if (y < job->plan.frame_size[DOWN] && x < job->plan.frame_size[ACROSS]) convert_pixel(job, y, x);
}

KERNEL convert(const Job job) { convert_own_pixel(&job); }

/* Each layer of the grid has one of the jobs, which lie in the GPU's memory. */
KERNEL convert_all(const Job *__restrict__ jobs) { convert_own_pixel(&jobs[blockIdx.z]); }
