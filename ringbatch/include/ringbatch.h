/* Sends frames from a C or C++ program to a ringbatch daemon on the same host. docs/c.md is the manual.
 *
 *     rb_producer *camera = rb_open("robot", "cam", "front");
 *     if (rb_push(camera, pixels, sizeof pixels, RB_NOW, RB_NO_TIMEOUT)) puts(rb_error(camera));
 *     rb_close(camera, 5);
 *
 * It starts no thread and handles no signal. Use each producer from one thread at a time.
 * Names that end in an underscore are private. */
#ifndef RINGBATCH_H
#define RINGBATCH_H

#include "ringbatch_copy.h"

#ifndef RB_COPY_ONLY

#define RB_LANE_PROTOCOL 1
#define RB_MAX_FIELDS 64
#define RB_MAX_AXES 8
/* Of meta or info, packed. With this, one note always has room for both. */
#define RB_MAX_META_BYTES (60 * 1024)

/* Stamps are nanoseconds. This one stands for the wall clock. */
#define RB_NOW INT64_MIN
/* Timeouts are seconds. With this one, a "block" stream waits for good, and an "overwrite" stream 0.1 s at most. */
#define RB_NO_TIMEOUT (-1.0)

/* After any but RB_OK, rb_error has the cause. */
typedef enum {
    RB_OK = 0,
    RB_TIMEOUT = 1,   /* The daemon or a consumer is slow or absent. Call again. */
    RB_BAD_FRAME = 2, /* A frame, meta or info doesn't fit the stream. Other frames are unharmed. */
    RB_REFUSED = 3,   /* The daemon has no such stream, has changed its spec, or won't take this producer. */
    RB_DROPPED = 4,   /* From rb_flush: some frames since the last flush never reached the ring. */
    RB_MISUSE = 5,    /* A bad argument, or a call out of order. */
    RB_SYSTEM = 6     /* No memory, descriptors or permission. */
} rb_result;

typedef struct rb_producer rb_producer;

/* One field of a frame, in C order. A ragged field's length follows from its bytes. With no dtype or no axes, the
 * spec's are meant. Else they describe an image to convert, or are checked against the spec. */
typedef struct {
    const void *data;
    size_t bytes;
    const char *dtype;
    size_t axes;
    size_t shape[RB_MAX_AXES];
} rb_array;

/* One key of meta or info. Make it with rb_integer, rb_real, rb_reals or rb_text. */
typedef struct {
    const char *key;
    char kind_;
    int64_t integer_;
    double real_;
    const void *values_;
    size_t count_;
} rb_item;

/* Never waits, and needs no daemon yet. `source` may be NULL. A bad name, or a NULL for lack of memory, is reported by
 * the next call. */
static inline rb_producer *rb_open(const char *daemon, const char *stream, const char *source);
/* Waits for the daemon. The calls that send connect by themselves. */
static inline rb_result rb_connect(rb_producer *producer, double timeout);
/* Such as "uint8[3,256,224]", or "" before the first connection. */
static inline const char *rb_spec(const rb_producer *producer);

static inline rb_array rb_bytes(const void *data, size_t bytes);
/* [height,width,channels], or [height,width] if `channels` is 0. */
static inline rb_array rb_image(const void *data, const char *dtype, size_t height, size_t width, size_t channels);

/* Sends one frame. The caller's memory is free again on return. `arrays` has every field, in the spec's order. */
static inline rb_result rb_push(rb_producer *producer, const void *data, size_t bytes, int64_t stamp, double timeout);
static inline rb_result rb_push_arrays(rb_producer *producer, const rb_array *arrays, size_t count, int64_t stamp,
                                       double timeout);

/* Lends the next frame's own memory, one pointer for each field, until rb_commit or rb_cancel. */
static inline rb_result rb_loan(rb_producer *producer, size_t bytes, void **memory, double timeout);
static inline rb_result rb_loan_arrays(rb_producer *producer, const rb_array *arrays, size_t count, void **memory,
                                       double timeout);
/* Keeps only the first bytes of a loan's ragged field. */
static inline rb_result rb_shorten(rb_producer *producer, size_t field, size_t bytes);
static inline rb_result rb_commit(rb_producer *producer, int64_t stamp);
static inline void rb_cancel(rb_producer *producer);

static inline rb_item rb_integer(const char *key, int64_t value);
static inline rb_item rb_real(const char *key, double value);
static inline rb_item rb_reals(const char *key, const double *values, size_t count);
static inline rb_item rb_text(const char *key, const char *utf8);
/* Meta goes with the next frame alone, and info with all later frames. Both are copied at once. */
static inline rb_result rb_set_meta(rb_producer *producer, const rb_item *items, size_t count);
static inline rb_result rb_set_info(rb_producer *producer, const rb_item *items, size_t count);

/* Waits until the ring has every frame sent so far. */
static inline rb_result rb_flush(rb_producer *producer, double timeout);
/* Ends the stream, once its other producers have ended or left. */
static inline rb_result rb_end(rb_producer *producer, double timeout);
/* Waits for the daemon to have the frames sent so far, and frees the producer whatever the result. */
static inline rb_result rb_close(rb_producer *producer, double timeout);

/* How many frames the daemon failed to write or, under "overwrite", was too slow or out of reach for. */
static inline int64_t rb_dropped(rb_producer *producer);
/* The cause of the last failure. It is valid until the next call with this producer. */
static inline const char *rb_error(const rb_producer *producer);

#include "ringbatch_frames.h"

#endif
#endif
