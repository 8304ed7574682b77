// kernel.cu as a host function, which runs the threads of a launch one after another.
#define __global__
static struct { int x, y, z; } blockIdx, blockDim, threadIdx;
#include "kernel.cu"

extern "C" int job_bytes() { return sizeof(Job); }

extern "C" void launch(int all, int grid_x, int grid_y, int grid_z, int block_x, int block_y, void **arguments) {
    blockDim = {block_x, block_y, 1};
    for (blockIdx.z = 0; blockIdx.z < grid_z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid_y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid_x; blockIdx.x++)
                for (threadIdx.y = 0; threadIdx.y < block_y; threadIdx.y++)
                    for (threadIdx.x = 0; threadIdx.x < block_x; threadIdx.x++)
                        all ? convert_all(*(const Job **)arguments[0]) : convert(*(const Job *)arguments[0]);
}
