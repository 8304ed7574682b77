/* ringbatch's own kernels. Their source is compiled for the host, and a launch runs its threads one after another. */
#include "gpu.h"

#define KERNEL static void
typedef struct { int x, y, z; } Place;
static Place blockIdx, blockDim, threadIdx;
#include "../../ringbatch/transform/kernel.cu"

typedef struct { int device; Place grid, block; Job job; const Job *jobs; } Launch;

static int reaches_its_memory(int device, const Job *job) {
    return can_access(device, (uintptr_t)job->in[0].data) && can_access(device, (uintptr_t)job->out.data);
}

static void run(void *queued) {
    Launch *launch = queued;
    blockDim = launch->block;
    for (blockIdx.z = 0; blockIdx.z < launch->grid.z; blockIdx.z++) {
        if (!reaches_its_memory(launch->device, launch->jobs ? &launch->jobs[blockIdx.z] : &launch->job)) {
            broken("a kernel", "memory that its GPU can reach");
            return;
        }
        for (blockIdx.y = 0; blockIdx.y < launch->grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < launch->grid.x; blockIdx.x++)
                for (threadIdx.y = 0; threadIdx.y < blockDim.y; threadIdx.y++)
                    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
                        launch->jobs ? convert_all(launch->jobs) : convert(launch->job);
    }
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER;
    REQUIRE(context_depth && !memcmp(image, "\177ELF", 4));
    return modules_refused ? CUDA_ERROR_NO_BINARY_FOR_GPU : (*module = (CUmodule)run, OK);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = !strcmp(name, "convert") ? (CUfunction)convert : !strcmp(name, "convert_all") ? (CUfunction)convert_all : NULL;
    return *function ? OK : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, Stream *stream, void **arguments, void **extra) {
    ENTER;
    REQUIRE(context_depth && grid_y < 65536 && grid_z < 65536 && block_z == 1);
    Launch launch = {DEVICE, {grid_x, grid_y, grid_z}, {block_x, block_y, 1}};
    if (function == (CUfunction)convert) launch.job = *(const Job *)arguments[0];
    else launch.jobs = *(const Job **)arguments[0];
    REQUIRE(!launch.jobs || can_access(DEVICE, (uintptr_t)launch.jobs));
    return queue_launch(stream_of(stream), run, memcpy(malloc(sizeof launch), &launch, sizeof launch));
}
