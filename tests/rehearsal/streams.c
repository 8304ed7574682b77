/* Streams, events and graph capture. Work is done as late as it may be: when somebody waits for it, or asks about an
 * event that was recorded `late_microseconds` ago. */
#include "gpu.h"
#include <pthread.h>

typedef struct { Stream *stream; long position; } Mark;

struct CUevent_st { Mark *marks; int count, covers_kernels; double due; };

typedef struct Work {
    enum { COPY, FILL, PAUSE, WAIT, KERNEL, LAUNCH } kind;
    uintptr_t to, from;
    size_t size;
    int value;
    double until;
    Mark after;
    void (*kernel)(void), (*run)(void *), *launch;
    struct Work *next;
} Work;

typedef struct { Work *first, *last; } List;

struct CUstream_st { int device; List work; long queued, done; double busy_until; Stream *next; };
struct CUgraph_st { List work; };

static Stream *streams, *default_streams[GPUS];
static struct { Stream *stream; pthread_t thread; int mode, invalid; unsigned long long id; CUgraph graph; } capture;
static __thread int thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

Stream *new_stream(void) {
    Stream *stream = calloc(1, sizeof *stream);
    stream->device = DEVICE, stream->next = streams, active[DEVICE] = 1;
    return streams = stream;
}

Stream *stream_of(Stream *handle) {
    if (handle > CU_STREAM_PER_THREAD) return handle;
    return default_streams[DEVICE] = default_streams[DEVICE] ?: new_stream();
}

int stream_device(Stream *stream) { return stream->device; }

static CUresult break_capture(void) {
    capture.invalid = 1;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

/* The rule that cuda.h gives under cuThreadExchangeStreamCaptureMode. */
CUresult unsafe_call(void) {
    if (!capture.stream || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return OK;
    if (pthread_equal(capture.thread, pthread_self()))
        return capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED ? OK : break_capture();
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == capture.mode ? break_capture() : OK;
}

/* A call about all of a GPU's work breaks a capture there, in any mode. */
static CUresult whole_device_call(int device) {
    return capture.stream && capture.stream->device == device ? break_capture() : OK;
}

CUresult exchange_capture_mode(int *mode) {
    int before = thread_mode;
    thread_mode = *mode, *mode = before;
    return OK;
}

static CUresult queue(Stream *stream, Work work) {
    int captured = stream == capture.stream;
    List *list = captured ? &capture.graph->work : &stream->work;
    if (captured && capture.invalid) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    Work *added = memcpy(malloc(sizeof work), &work, sizeof work);
    *(list->first ? &list->last->next : &list->first) = added;
    list->last = added, stream->queued += !captured;
    default_stream_uses += stream == default_streams[stream->device] && work.kind != PAUSE;
    return OK;
}

void rehearsal_count_copy(uintptr_t to, uintptr_t from, size_t size) {
    if (device_range(to) && !device_range(from)) bytes_uploaded += size, pageable_uploads += !find_range(PINNED, from, 1);
    if (device_range(from) && !device_range(to)) bytes_downloaded += size;
}

CUresult queue_launch(Stream *stream, void (*run)(void *), void *launch) {
    return launches++, queue(stream, (Work){LAUNCH, .run = run, .launch = launch});
}

CUresult queue_copy(Stream *stream, uintptr_t to, uintptr_t from, size_t size) {
    rehearsal_count_copy(to, from, size);
    return queue(stream, (Work){COPY, to, from, size});
}

CUresult queue_fill(Stream *stream, uintptr_t to, int value, size_t size) {
    return queue(stream, (Work){FILL, to, 0, size, value});
}

CUresult queue_wait(Stream *stream, Event *event) {
    for (int index = 0; index < event->count; index++) TRY(queue(stream, (Work){WAIT, .after = event->marks[index]}));
    return OK;
}

int work_touches(uintptr_t start, size_t size) {
    for (Stream *stream = streams; stream; stream = stream->next)
        for (Work *work = stream->work.first; work; work = work->next)
            if (work->size && (work->to - start < size || work->from - start < size)) return 1;
    return 0;
}

static void perform(Work *work) {
    if (work->kind == COPY) memmove((void *)work->to, (void *)work->from, work->size);
    if (work->kind == FILL) memset((void *)work->to, work->value, work->size);
    if (work->kind == LAUNCH) work->run(work->launch);
}

/* Does what can be done up to a mark, and says whether that was all of it. */
static int reach(Mark mark) {
    Stream *stream = mark.stream;
    while (stream->done < mark.position) {
        Work *work = stream->work.first;
        if (work->kind == COPY && copies_stalled) return 0;
        if (work->kind == PAUSE && now() < work->until) return 0;
        if (work->kind == WAIT && !reach(work->after)) return 0;
        perform(work);
        stream->work.first = work->next, stream->done++;
        free(work);
    }
    return 1;
}

static void finish(Stream *stream) {
    for (Mark mark = {stream, stream->queued}; !reach(mark);) nap();
}

void finish_device(int device) {
    for (Stream *stream = streams; stream; stream = stream->next)
        if (stream->device == device) finish(stream);
}

static CUresult asking_about(Stream *stream) { return stream == capture.stream ? break_capture() : unsafe_call(); }

CUresult synchronize_stream(Stream *stream) {
    TRY(asking_about(stream));
    count_wait(), default_stream_uses += stream == default_streams[stream->device];
    finish(stream);
    return OK;
}

CUresult synchronize_device(int device) {
    TRY(whole_device_call(device));
    count_wait();
    finish_device(device);
    return OK;
}

CUresult query_stream(Stream *stream) {
    TRY(asking_about(stream));
    return reach((Mark){stream, stream->queued}) ? OK : CUDA_ERROR_NOT_READY;
}

Event *new_event(void) { return calloc(1, sizeof(Event)); }

static void restart(Event *event) { event->count = event->covers_kernels = 0, event->due = now() + late_microseconds / 1e6; }

static void mark(Event *event, Stream *stream) {
    event->marks = realloc(event->marks, ++event->count * sizeof(Mark));
    event->marks[event->count - 1] = (Mark){stream, stream->queued};
}

CUresult record(Event *event, Stream *stream) {
    restart(event);
    mark(event, stream);
    return OK;
}

CUresult record_device(Event *event, int device) {
    TRY(whole_device_call(device));
    restart(event);
    event->covers_kernels = kernels_running;
    for (Stream *stream = streams; stream; stream = stream->next)
        if (stream->device == device && stream->work.first) mark(event, stream);
    return OK;
}

static int reached(Event *event) {
    for (int index = 0; index < event->count; index++)
        if (!reach(event->marks[index])) return 0;
    return !(event->covers_kernels && kernels_running);
}

CUresult query_event(Event *event) {
    TRY(unsafe_call());
    return now() >= event->due && reached(event) ? OK : CUDA_ERROR_NOT_READY;
}

CUresult synchronize_event(Event *event) {
    TRY(unsafe_call());
    count_wait();
    while (!reached(event)) nap();
    return OK;
}

CUresult cudaStreamBeginCapture(Stream *stream, int mode) {
    ENTER;
    REQUIRE(!capture.stream && stream > CU_STREAM_PER_THREAD); /* One at a time is enough for the tests. */
    capture.stream = stream, capture.thread = pthread_self(), capture.mode = mode, capture.invalid = 0;
    capture.graph = calloc(1, sizeof *capture.graph), capture.id++;
    return OK;
}

CUresult cudaStreamEndCapture(Stream *stream, CUgraph *graph) {
    ENTER;
    REQUIRE(stream == capture.stream);
    capture.stream = NULL, *graph = capture.invalid ? NULL : capture.graph;
    return capture.invalid ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : OK;
}

CUresult cudaStreamGetCaptureInfo(Stream *stream, int *status, unsigned long long *id, CUgraph *graph) {
    ENTER;
    *status = !stream || stream != capture.stream ? cudaStreamCaptureStatusNone
              : capture.invalid                   ? cudaStreamCaptureStatusInvalidated
                                                  : cudaStreamCaptureStatusActive;
    if (id) *id = capture.id;
    if (graph) *graph = capture.graph;
    return OK;
}

CUresult cudaStreamIsCapturing(Stream *stream, int *status) { return cudaStreamGetCaptureInfo(stream, status, 0, 0); }
CUresult cudaGraphInstantiateWithFlags(CUgraph *runnable, CUgraph graph) { return *runnable = graph, OK; }
CUresult cudaGraphDestroy(CUgraph graph) { return OK; }
CUresult cudaGraphExecDestroy(CUgraph graph) { return OK; }

CUresult cudaGraphGetNodes(CUgraph graph, void *nodes, size_t *count) {
    *count = 0;
    for (Work *work = graph->work.first; work; work = work->next) ++*count;
    return OK;
}

/* For kernels.py, which runs a kernel once the work before it is done. */
CUresult rehearsal_begin_kernel(int device, Stream *handle, uintptr_t *addresses, int count) {
    ENTER;
    for (int index = 0; index < count; index++) REQUIRE(can_access(device, addresses[index]));
    Stream *stream = handle ?: default_streams[device];
    launches++, default_stream_uses += !handle;
    if (stream && stream != capture.stream) finish(stream);
    return OK;
}

CUresult rehearsal_capture_kernel(Stream *stream, void (*kernel)(void)) {
    ENTER;
    return queue(stream, (Work){KERNEL, .kernel = kernel});
}

CUresult rehearsal_pause(Stream *handle, double seconds) {
    ENTER;
    Stream *stream = stream_of(handle);
    stream->busy_until = (stream->busy_until > now() ? stream->busy_until : now()) + seconds;
    return queue(stream, (Work){PAUSE, .until = stream->busy_until});
}

/* Kernels are Python, which must not run under the lock. */
CUresult cudaGraphLaunch(CUgraph graph, Stream *handle) {
    TRY(rehearsal_begin_kernel(DEVICE, handle, NULL, 0));
    for (Work *work = graph->work.first; work; work = work->next) work->kind == KERNEL ? work->kernel() : perform(work);
    return OK;
}
