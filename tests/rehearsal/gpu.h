/* What the parts of the simulated GPUs share. "Device" memory is host memory, so kernels can run on the CPU. */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <driver_types.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GPUS 8
#define GRANULARITY (2u << 20)
#define TOTAL_MEMORY (8ull << 30)
#define OK CUDA_SUCCESS

/* The driver and the runtime number their errors alike, so both return these. */
#define TRY(call) do { CUresult status_ = (call); if (status_) return status_; } while (0)
#define REQUIRE(rule) do { if (!(rule)) return broken(__func__, #rule); } while (0)
#define ENTER TRY(initialise()); __attribute__((cleanup(leave))) int entered_ = enter()

/* devices.c. The variables are for tests to set and read. */
extern volatile int copies_stalled, copies_failing, kernels_running, export_refused, import_refused, pinning_refused;
extern volatile int integrated, free_megabytes, fences_failing, late_microseconds;
extern int broken_rules, live_handles, live_mappings, context_syncs, copies_queued, event_queries, ipc_calls;
extern uintptr_t last_copy_source;
/* What the work costs. `watched_waits` are those of the thread whose id is `watched_thread`. */
extern volatile int watched_thread, modules_refused;
extern int pageable_uploads, bytes_uploaded, bytes_downloaded, default_stream_uses, launches, waits, watched_waits;

/* The library is preloaded, so its inner names must not replace those of other libraries. */
#pragma GCC visibility push(hidden)
extern int active[GPUS], peer_enabled[GPUS][GPUS];
extern __thread int context_depth, current[16];
#define DEVICE current[context_depth]

CUresult initialise(void);
int enter(void);
void leave(int *entered);
void nap(void);
double now(void);
CUresult broken(const char *function, const char *rule);
int gpu_count(void);
void gpu_uuid(int device, char bytes[16]);
int peers_possible(void);
void count_wait(void);

/* memory.c */
typedef enum { RESERVED, MAPPED, ALLOCATED, PINNED } Kind;
typedef struct Range { Kind kind; uintptr_t start; size_t size; int device, fd, access; struct Range *next; } Range;

Range *add_range(Kind kind, uintptr_t start, size_t size, int device);
Range *find_range(Kind kind, uintptr_t start, size_t size);
Range *device_range(uintptr_t address);
int inside(Kind kind, uintptr_t start, size_t size);
CUresult remove_range(Kind kind, uintptr_t start);
int can_access(int device, uintptr_t address);
size_t free_memory(void);

/* streams.c */
typedef struct CUstream_st Stream;
typedef struct CUevent_st Event;

Stream *new_stream(void);
Stream *stream_of(Stream *handle);
int stream_device(Stream *stream);
CUresult unsafe_call(void);
CUresult queue_copy(Stream *stream, uintptr_t to, uintptr_t from, size_t size);
CUresult queue_fill(Stream *stream, uintptr_t to, int value, size_t size);
CUresult queue_launch(Stream *stream, void (*run)(void *), void *launch);
CUresult queue_wait(Stream *stream, Event *event);
int work_touches(uintptr_t start, size_t size);
void finish_device(int device);
CUresult synchronize_stream(Stream *stream);
CUresult synchronize_device(int device);
CUresult query_stream(Stream *stream);
Event *new_event(void);
CUresult record(Event *event, Stream *stream);
CUresult record_device(Event *event, int device);
CUresult query_event(Event *event);
CUresult synchronize_event(Event *event);
CUresult exchange_capture_mode(int *mode);
#pragma GCC visibility pop
