/* The calls of the CUDA runtime that torch makes. The library is preloaded, so these come before libcudart's. */
#include "gpu.h"
#include <fcntl.h>
#include <stdio.h>

#define UNSAFE ENTER; TRY(unsafe_call())

CUresult cudaGetDeviceCount(int *count) { return *count = gpu_count(), initialise(); }
CUresult cudaGetDevice(int *device) { return *device = DEVICE, initialise(); }
CUresult cudaSetDevice(int device) { ENTER; REQUIRE(device < gpu_count()); return DEVICE = device, active[device] = 1, OK; }
CUresult cudaGetLastError(void) { return OK; }
CUresult cudaPeekAtLastError(void) { return OK; }
CUresult cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
CUresult cudaDeviceGetAttribute(int *value, int attribute, int device) { return cuDeviceGetAttribute(value, attribute, device); }
CUresult cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, OK; }
CUresult cudaDeviceSynchronize(void) { ENTER; return synchronize_device(DEVICE); }
CUresult cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = peers_possible(), OK; }
CUresult cudaThreadExchangeStreamCaptureMode(int *mode) { return exchange_capture_mode(mode); }

CUresult cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    REQUIRE(peers_possible());
    return peer_enabled[DEVICE][peer] = 1, OK;
}

CUresult cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "rehearsal", .major = 9, .totalGlobalMem = TOTAL_MEMORY, .multiProcessorCount = 132, .warpSize = 32,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .integrated = integrated,
        .maxGridSize = {65535, 65535, 65535}, .maxThreadsDim = {1024, 1024, 64},
    };
    return gpu_uuid(device, properties->uuid.bytes), OK;
}

CUresult cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags, void *status) {
    return cuGetProcAddress(name, function, version, flags, status);
}

static CUresult map_file(void **address, int fd, size_t size) {
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    add_range(ALLOCATED, (uintptr_t)*address, size, DEVICE)->fd = fd, active[DEVICE] = 1;
    return OK;
}

/* A file, so that torch's own sharing between processes works too. */
CUresult cudaMalloc(void **address, size_t size) {
    UNSAFE;
    if (size > TOTAL_MEMORY) return CUDA_ERROR_OUT_OF_MEMORY;
    int fd = memfd_create("rehearsal", MFD_CLOEXEC);
    return ftruncate(fd, size) ? CUDA_ERROR_OUT_OF_MEMORY : map_file(address, fd, size);
}

CUresult cudaFree(void *address) {
    UNSAFE;
    if (!address) return OK;
    REQUIRE(find_range(ALLOCATED, (uintptr_t)address, 1));
    Range range = *find_range(ALLOCATED, (uintptr_t)address, 1);
    for (int device = 0; device < gpu_count(); device++) finish_device(device);
    TRY(remove_range(ALLOCATED, range.start));
    return close(range.fd), munmap(address, range.size);
}

CUresult cudaHostAlloc(void **address, size_t size, unsigned flags) {
    UNSAFE;
    *address = aligned_alloc(4096, (size + 4095) / 4096 * 4096);
    return add_range(PINNED, (uintptr_t)*address, size, DEVICE), OK;
}

CUresult cudaFreeHost(void *address) {
    UNSAFE;
    for (int device = 0; device < gpu_count(); device++) finish_device(device);
    TRY(remove_range(PINNED, (uintptr_t)address));
    return free(address), OK;
}

CUresult cudaMemGetInfo(size_t *free, size_t *total) { return *free = free_memory(), *total = TOTAL_MEMORY, initialise(); }

CUresult cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
    ENTER;
    Range *range = device_range((uintptr_t)address) ?: find_range(PINNED, (uintptr_t)address, 1);
    *attributes = (struct cudaPointerAttributes){cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
    if (range)
        *attributes = (struct cudaPointerAttributes){
            range->kind == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice, range->device, address, address};
    return OK;
}

/* Between GPUs that have no access to each other, a driver copies only memory that came from cudaMalloc. */
CUresult cudaMemcpyAsync(uintptr_t to, uintptr_t from, size_t size, int kind, Stream *handle) {
    ENTER;
    Stream *stream = stream_of(handle);
    Range *target = device_range(to), *source = device_range(from);
    if (target && source && (target->kind == MAPPED || source->kind == MAPPED))
        REQUIRE(can_access(stream_device(stream), to) && can_access(stream_device(stream), from));
    TRY(queue_copy(stream, to, from, size));
    int pageable = (!target && !inside(PINNED, to, size)) || (!source && !inside(PINNED, from, size));
    return pageable ? synchronize_stream(stream) : OK;
}

CUresult cudaMemcpyPeerAsync(uintptr_t to, int to_device, uintptr_t from, int from_device, size_t size, Stream *stream) {
    ENTER;
    return queue_copy(stream_of(stream), to, from, size);
}

CUresult cudaMemsetAsync(uintptr_t to, int value, size_t size, Stream *stream) {
    ENTER;
    return queue_fill(stream_of(stream), to, value, size);
}

CUresult cudaStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
    ENTER;
    REQUIRE(flags == cudaStreamNonBlocking); /* The default stream's waiting for the others isn't simulated. */
    return *stream = new_stream(), OK;
}

CUresult cudaStreamSynchronize(Stream *stream) { ENTER; return synchronize_stream(stream_of(stream)); }
CUresult cudaStreamQuery(Stream *stream) { ENTER; return query_stream(stream_of(stream)); }
CUresult cudaStreamWaitEvent(Stream *stream, Event *event, unsigned flags) { ENTER; return queue_wait(stream_of(stream), event); }
CUresult cudaEventCreateWithFlags(Event **event, unsigned flags) { ENTER; return *event = new_event(), OK; }
CUresult cudaEventDestroy(Event *event) { return OK; }
CUresult cudaEventRecord(Event *event, Stream *stream) { ENTER; return record(event, stream_of(stream)); }
CUresult cudaEventRecordWithFlags(Event *event, Stream *stream, unsigned flags) { return cudaEventRecord(event, stream); }
CUresult cudaEventQuery(Event *event) { ENTER; return query_event(event); }
CUresult cudaEventSynchronize(Event *event) { ENTER; return synchronize_event(event); }

/* Another process can't wait for this one's work, so that is done before anything is shared. */
CUresult cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *address) {
    ENTER;
    Range *range = find_range(ALLOCATED, (uintptr_t)address, 1);
    REQUIRE(range);
    snprintf(handle->reserved, sizeof handle->reserved, "/proc/%d/fd/%d", getpid(), range->fd);
    return ipc_calls++, OK;
}

CUresult cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle, Event *event) { ENTER; return synchronize_event(event); }
CUresult cudaIpcOpenEventHandle(Event **event, cudaIpcEventHandle_t handle) { return *event = new_event(), OK; }
CUresult cudaIpcCloseMemHandle(void *address) { return cudaFree(address); }

CUresult cudaIpcOpenMemHandle(void **address, cudaIpcMemHandle_t handle, unsigned flags) {
    UNSAFE;
    int fd = open(handle.reserved, O_RDWR | O_CLOEXEC);
    return ipc_calls++, fd < 0 ? CUDA_ERROR_INVALID_HANDLE : map_file(address, fd, lseek(fd, 0, SEEK_END));
}

/* A kernel that gets this far has no version in kernels.py, and its result would be rubbish. */
static CUresult no_kernel(void) {
    broken("a kernel", "a version that runs on the CPU");
    abort();
}

CUresult cudaLaunchKernel(void) { return no_kernel(); }
CUresult cudaLaunchKernelExC(void) { return no_kernel(); }
CUresult __cudaPushCallConfiguration(void) { return no_kernel(); }
