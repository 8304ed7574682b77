/* The calls of cuda.h that ringbatch makes, through the real cuda-bindings. Those that break its rules fail. */
#include "gpu.h"
#include <dlfcn.h>
#include <stdio.h>
#include <sys/stat.h>

#define IN_CONTEXT ENTER; REQUIRE(context_depth)
#define UNSAFE IN_CONTEXT; TRY(unsafe_call())
#define POPULATE_WRITE 23

typedef struct { int fd, exportable, device; size_t size; } Allocation;

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char renamed[128]; /* cuda.h gives some functions this suffix. */
    snprintf(renamed, sizeof renamed, "%s_v2", name);
    *function = dlsym(self, name) ?: dlsym(self, renamed);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return OK;
}

CUresult cuInit(unsigned flags) { return initialise(); }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, OK; }
CUresult cuDeviceGet(CUdevice *device, int index) { REQUIRE(index < gpu_count()); return *device = index, OK; }
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return gpu_uuid(device, uuid->bytes), OK; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { return exchange_capture_mode((int *)mode); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return *value = attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED && integrated, OK;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER;
    active[device] = 1, *context = (CUcontext)&active[device];
    return OK;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    return *flags = 0, *is_active = active[device], OK;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER;
    REQUIRE((int *)context >= active && (int *)context < active + GPUS);
    current[++context_depth] = (int *)context - active;
    return OK;
}

CUresult cuCtxPopCurrent(CUcontext *context) { REQUIRE(context_depth); return context_depth--, OK; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)&active[DEVICE], OK; }
CUresult cuCtxSynchronize(void) { IN_CONTEXT; context_syncs++; return synchronize_device(DEVICE); }

CUresult cuCtxRecordEvent(CUcontext context, Event *event) {
    IN_CONTEXT;
    REQUIRE((int *)context == &active[DEVICE]);
    return fences_failing ? CUDA_ERROR_UNKNOWN : record_device(event, DEVICE);
}

CUresult cuMemGetInfo(size_t *free, size_t *total) { IN_CONTEXT; return *free = free_memory(), *total = TOTAL_MEMORY, OK; }

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *wanted, CUmemAllocationGranularity_flags option) {
    return *size = GRANULARITY, OK;
}

static CUmemGenericAllocationHandle new_allocation(int fd, int exportable, size_t size) {
    Allocation *allocation = malloc(sizeof *allocation);
    *allocation = (Allocation){fd, exportable, DEVICE, size};
    return live_handles++, (uintptr_t)allocation;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *wanted, unsigned long long flags) {
    UNSAFE;
    REQUIRE(size && size % GRANULARITY == 0 && !flags && wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED);
    REQUIRE(wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE && wanted->location.id == DEVICE);
    /* An integrated GPU takes memory back from the page cache, which it doesn't report as free. */
    if (size > (integrated ? TOTAL_MEMORY : free_memory())) return CUDA_ERROR_OUT_OF_MEMORY;
    if (wanted->requestedHandleTypes && export_refused) return CUDA_ERROR_NOT_SUPPORTED;
    int fd = memfd_create("rehearsal", MFD_CLOEXEC);
    *handle = new_allocation(fd, wanted->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, size);
    return ftruncate(fd, size) ? CUDA_ERROR_OUT_OF_MEMORY : OK;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    UNSAFE;
    close(((Allocation *)handle)->fd), free((void *)handle), live_handles--;
    return OK;
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags) {
    UNSAFE;
    REQUIRE(((Allocation *)handle)->exportable && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
    return *(int *)fd = dup(((Allocation *)handle)->fd), OK;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd, CUmemAllocationHandleType type) {
    UNSAFE;
    struct stat file;
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && (uintptr_t)fd < 1 << 20 && !fstat((intptr_t)fd, &file));
    if (import_refused) return CUDA_ERROR_NOT_SUPPORTED;
    return *handle = new_allocation(dup((intptr_t)fd), 1, file.st_size), OK;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
    UNSAFE;
    REQUIRE(size % GRANULARITY == 0 && !flags);
    *start = (uintptr_t)mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return add_range(RESERVED, *start, size, DEVICE), OK;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    UNSAFE;
    Allocation *allocation = (Allocation *)handle;
    REQUIRE(!offset && !flags && size == allocation->size);
    REQUIRE(inside(RESERVED, address, size) && !find_range(MAPPED, address, size));
    mmap((void *)address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, allocation->fd, 0);
    return live_mappings++, add_range(MAPPED, address, size, allocation->device), OK;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    UNSAFE;
    REQUIRE(count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE && inside(MAPPED, address, size));
    Range *range = find_range(MAPPED, address, size);
    REQUIRE(access->location.id == range->device || peers_possible());
    range->access |= 1 << access->location.id;
    return mprotect((void *)address, size, access->flags); /* 1 is read and 3 is read-write, as for mmap. */
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    UNSAFE;
    Range *range = find_range(MAPPED, address, 1);
    REQUIRE(range && range->size == size);
    TRY(remove_range(MAPPED, address));
    mmap((void *)address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return live_mappings--, OK;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    UNSAFE;
    REQUIRE(!find_range(MAPPED, address, size));
    TRY(remove_range(RESERVED, address));
    return munmap((void *)address, size);
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    UNSAFE;
    return *address = malloc(size), add_range(PINNED, (uintptr_t)*address, size, DEVICE), OK;
}

CUresult cuMemFreeHost(void *address) {
    UNSAFE;
    TRY(remove_range(PINNED, (uintptr_t)address));
    return free(address), OK;
}

CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) {
    UNSAFE;
    REQUIRE(!find_range(PINNED, (uintptr_t)address, size));
    REQUIRE(!madvise(address, 4096, POPULATE_WRITE)); /* It must be writable. */
    count_wait(); /* Locking pages takes a driver milliseconds, and unlocking them may wait for the GPU. */
    if (pinning_refused) return CUDA_ERROR_NOT_SUPPORTED;
    return add_range(PINNED, (uintptr_t)address, size, DEVICE), OK;
}

CUresult cuMemHostUnregister(void *address) { UNSAFE; count_wait(); return remove_range(PINNED, (uintptr_t)address); }

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pointer, void *address, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(!flags && inside(PINNED, (uintptr_t)address, 1));
    return *pointer = (uintptr_t)address, OK;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    IN_CONTEXT;
    REQUIRE(attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
    return inside(PINNED, pointer, 1) ? (*(unsigned *)value = CU_MEMORYTYPE_HOST, OK) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamCreate(Stream **stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == CU_STREAM_NON_BLOCKING);
    return *stream = new_stream(), OK;
}

CUresult cuStreamSynchronize(Stream *stream) { IN_CONTEXT; return synchronize_stream(stream_of(stream)); }
CUresult cuStreamDestroy(Stream *stream) { IN_CONTEXT; return OK; }
CUresult cuEventCreate(Event **event, unsigned flags) { IN_CONTEXT; return *event = new_event(), OK; }
CUresult cuEventDestroy(Event *event) { IN_CONTEXT; return OK; }
CUresult cuEventRecord(Event *event, Stream *stream) { IN_CONTEXT; return record(event, stream_of(stream)); }
CUresult cuEventQuery(Event *event) { IN_CONTEXT; event_queries++; return query_event(event); }
CUresult cuEventSynchronize(Event *event) { IN_CONTEXT; return synchronize_event(event); }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, Stream *stream) {
    IN_CONTEXT;
    REQUIRE(stream && inside(PINNED, (uintptr_t)from, size)); /* Else a driver would copy before it returns. */
    REQUIRE((inside(RESERVED, to, size) || inside(ALLOCATED, to, size)) && can_access(stream_device(stream), to));
    if (copies_failing) return CUDA_ERROR_UNKNOWN;
    copies_queued++, last_copy_source = (uintptr_t)from;
    return queue_copy(stream, to, (uintptr_t)from, size);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, Stream *stream) {
    IN_CONTEXT;
    REQUIRE(stream && inside(RESERVED, from, size) && can_access(stream_device(stream), from));
    return copies_failing ? CUDA_ERROR_UNKNOWN : queue_copy(stream, (uintptr_t)to, from, size);
}
