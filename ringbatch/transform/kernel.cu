/* The conversion on a GPU: one thread for each pixel of the frame. cuda_kernel.py compiles and launches it. */
#include "pixel.cuh"

extern "C" __global__ void convert(const Job job) {
    int y = blockIdx.y * blockDim.y + threadIdx.y, x = blockIdx.x * blockDim.x + threadIdx.x;
    if (y < job.plan.frame_size[DOWN] && x < job.plan.frame_size[ACROSS]) convert_pixel(&job, y, x);
}
