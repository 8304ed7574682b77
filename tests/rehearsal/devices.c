/* Which GPUs there are, which one a thread is on, and the lock around everything. */
#include "gpu.h"
#include <pthread.h>
#include <stdio.h>
#include <time.h>

volatile int copies_stalled, copies_failing, kernels_running, export_refused, import_refused, pinning_refused;
volatile int integrated, free_megabytes, fences_failing, late_microseconds = 200;
int broken_rules, live_handles, live_mappings, context_syncs, copies_queued, event_queries, ipc_calls;
uintptr_t last_copy_source;
volatile int watched_thread, modules_refused;
int pageable_uploads, bytes_uploaded, bytes_downloaded, default_stream_uses, launches, waits, watched_waits;
int active[GPUS], peer_enabled[GPUS][GPUS];
__thread int context_depth, current[16];

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

/* As on a real driver, a child that was forked after the first call can make none. */
CUresult initialise(void) {
    static pid_t owner;
    if (!owner) owner = getpid();
    return owner != getpid() ? CUDA_ERROR_NOT_INITIALIZED : gpu_count() ? OK : CUDA_ERROR_NO_DEVICE;
}

int enter(void) { return pthread_mutex_lock(&mutex); }
void leave(int *entered) { pthread_mutex_unlock(&mutex); }

void nap(void) {
    pthread_mutex_unlock(&mutex);
    usleep(200);
    pthread_mutex_lock(&mutex);
}

void count_wait(void) { waits++, watched_waits += gettid() == watched_thread; }

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

CUresult broken(const char *function, const char *rule) {
    fprintf(stderr, "CUDA rehearsal: %s needs %s\n", function, rule);
    broken_rules++;
    return CUDA_ERROR_INVALID_VALUE;
}

/* Each entry of CUDA_VISIBLE_DEVICES is an index or a UUID. Either way, its last digit says which GPU it is. */
static int visible(int numbers[GPUS]) {
    static int count = -1, found[GPUS];
    if (count < 0) {
        int entries = 0;
        for (const char *at = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1"; *at && entries < GPUS; at++)
            if (at[1] == ',' || !at[1]) found[entries++] = *at - '0';
        count = entries;
    }
    memcpy(numbers, found, sizeof found);
    return count;
}

int gpu_count(void) { return visible((int[GPUS]){0}); }

void gpu_uuid(int device, char bytes[16]) {
    int numbers[GPUS];
    visible(numbers);
    memcpy(bytes, "rehearse\0\377gpu..", 16); /* With bytes that a C string or UTF-8 would spoil. */
    bytes[15] = numbers[device];
}

int peers_possible(void) { return getenv("REHEARSAL_PEER_ACCESS") != NULL; }
