/* Part of ringbatch.h: the public constants and types. */
#ifndef RINGBATCH_TYPES_H
#define RINGBATCH_TYPES_H

#include <stddef.h>
#include <stdint.h>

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

#endif
