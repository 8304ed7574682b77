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

#include "ringbatch_types.h"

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
