/* Part of ringbatch.h: a producer's state, and its side of the shared memory. Nothing here waits.
 * Frames stay in a queue until the ring has them, so that they can be sent again after a break. */
#ifndef RINGBATCH_LANE_H
#define RINGBATCH_LANE_H

#if !defined(__linux__) || !defined(__LP64__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "ringbatch.h needs 64-bit, little-endian Linux"
#endif

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>
#include <time.h>

#include "ringbatch_copy.h"
#include "ringbatch_msgpack.h"
#include "ringbatch_types.h"

#ifndef CLOCK_MONOTONIC /* -std=c11 hides it. */
int clock_gettime(int, struct timespec *);
#endif

enum { RB_WALL_CLOCK_ = 0, RB_STEADY_CLOCK_ = 1, RB_COARSE_CLOCK_ = 6 };
/* The words of the state. */
enum { RB_WRITTEN_ = 0, RB_WRITING_ = 1, RB_ASLEEP_ = 16, RB_WAKE_SEQ_ = 17 };
enum { RB_SHIFTS_ = 64, RB_LIMITS_ = 128 };
enum { RB_READ_ = 32, RB_RECEIVED_, RB_PUBLISHED_, RB_ENDED_, RB_FAILED_, RB_OPEN_ };
/* The flags of a note. */
enum { RB_REDELIVERED_ = 1, RB_IN_RING_ = 2 };
/* A smaller ring stays in the cache, and a shorter copy doesn't repay waiting for its stores to reach memory. */
enum { RB_CACHE_BYTES_ = 8 << 20, RB_STREAMING_BYTES_ = 32 << 10 };

typedef struct {
    int64_t seq, stamp;
    uint32_t details_bytes;
    uint16_t frames, flags;
} rb_note_;

/* Mapped twice, back to back, so that anything up to `size` long is contiguous wherever it starts. */
typedef struct {
    char *start;
    size_t size;
} rb_mirror_;

typedef struct {
    char dtype[16];
    size_t axes, shape[RB_MAX_AXES];
} rb_form_;

typedef struct {
    rb_form_ form;           /* As in the spec. */
    rb_form_ given, checked; /* Of the image in hand, and of the last that the daemon was asked about. */
    const char *axis;        /* In the spec's text: the name of a ragged axis. */
    size_t axis_bytes, row_bytes, most_rows, slot_bytes;
    bool ragged;
    rb_mirror_ lane, ring;
    int64_t position;
} rb_field_;

/* The key "info" and its value, packed. */
typedef struct {
    rb_buffer_ packed;
    size_t users;
} rb_info_;

typedef struct {
    char *data;
    size_t bytes;
} rb_span_;

/* A frame, or with `note.frames` 0 the end of the stream. */
typedef struct rb_frame_ {
    struct rb_frame_ *next;
    rb_note_ note;
    int64_t sent_at, note_end;
    rb_buffer_ details; /* Packed keys and values, but for the info. */
    size_t keys;
    rb_info_ *info;
    char *copy;      /* Its bytes, if it has had to leave the shared memory. */
    rb_span_ *spans; /* One for each field. */
} rb_frame_;

struct rb_producer {
    char daemon[260], stream[260], source[1028], session[64], folder[4096], error[2048];
    char reason[1024]; /* What the daemon said before it hung up. */
    bool folder_is_public;
    rb_result unusable;

    /* From the first welcome on. */
    char *spec, *life;
    rb_field_ fields[RB_MAX_FIELDS];
    size_t field_count, depth;
    bool blocking, converts, ragged, streams;

    /* The connection. It has been welcomed if `state` is mapped. */
    int socket, descriptors[2 + 2 * RB_MAX_FIELDS];
    size_t descriptor_count;
    rb_buffer_ inbox;
    rb_mirror_ state, notes;
    bool congested, hung_up, lacks_info;
    int64_t written, read, awaited;
    int64_t dialled_at, dial_after, lost_at, looked_at, confirmed_at;

    /* The queue. Frames before `owed` are in flight, and the others have yet to be put in this connection's lane. */
    rb_frame_ *oldest, *owed, *newest, *spare, *loan;
    size_t in_flight;
    int64_t seq, received, published, ended, failed, dropped, reported;
    int64_t read_below; /* The last connection's daemon had read the notes of the seqs below this. */
    rb_buffer_ lost;    /* The seqs that were given up with the last connection, as int64s. */

    rb_buffer_ meta, scratch;
    rb_info_ *info, *info_sent;
};

__attribute__((format(printf, 3, 4))) static inline rb_result rb_fail_(rb_producer *p, rb_result result,
                                                                       const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(p->error, sizeof p->error, format, arguments);
    va_end(arguments);
    for (char *at = p->error; *at; at++)
        if ((unsigned char)*at < ' ' || *at == 127) *at = '?';
    return result;
}

static inline rb_result rb_no_memory_(rb_producer *p) { return rb_fail_(p, RB_SYSTEM, "there is no memory left."); }

static inline int64_t rb_clock_(int clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline int64_t rb_now_(void) { return rb_clock_(RB_STEADY_CLOCK_); }
static inline int64_t rb_min_(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t rb_max_(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t *rb_word_(const rb_producer *p, size_t word) { return (int64_t *)(void *)p->state.start + word; }

static inline int64_t rb_load_(const rb_producer *p, size_t word) {
    return __atomic_load_n(rb_word_(p, word), __ATOMIC_SEQ_CST);
}

static inline void rb_store_(rb_producer *p, size_t word, int64_t value) {
    __atomic_store_n(rb_word_(p, word), value, __ATOMIC_RELEASE);
}

/* No later load can pass this store. */
static inline void rb_store_first_(rb_producer *p, size_t word, int64_t value) {
    __atomic_store_n(rb_word_(p, word), value, __ATOMIC_SEQ_CST);
}

/* Messages are so short that the socket takes all of one or none. A hang-up is left for the next read to find. */
static inline bool rb_say_(rb_producer *p, const void *message, size_t size) {
    if (send(p->socket, message, size, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0) return true;
    p->looked_at = 0;
    return errno == EPIPE || errno == ECONNRESET;
}

/* Asks for a wake once the daemon is done with the frames below `seq`. With 0, once it has read the notes. */
static inline void rb_wake_at_(rb_producer *p, int64_t seq) {
    unsigned char message[18] = {0x92, 0xa7, 'w', 'a', 'k', 'e', '_', 'a', 't', 0xd3};
    if (!p->state.start || seq == p->awaited) return;
    for (int at = 0; at < 8; at++) message[17 - at] = (unsigned char)(seq >> 8 * at);
    p->congested = !rb_say_(p, message, sizeof message);
    p->awaited = p->congested ? -1 : seq;
}

/* Only a later frame would show the daemon the gap that dropped ones leave, and there may be none. */
static inline void rb_tell_of_drops_(rb_producer *p) {
    unsigned char message[18] = {0x92, 0xa7, 's', 'k', 'i', 'p', '_', 't', 'o', 0xd3};
    if (!p->state.start || p->owed || p->dropped <= p->reported) return;
    for (int at = 0; at < 8; at++) message[17 - at] = (unsigned char)(p->seq >> 8 * at);
    rb_say_(p, message, sizeof message);
}

/* Makes `*holder` one of the users of `info`, instead of what it held. */
static inline void rb_hold_info_(rb_info_ **holder, rb_info_ *info) {
    rb_info_ *old = *holder;
    if (old == info) return;
    if ((*holder = info)) info->users++;
    if (old && !--old->users) free(old->packed.bytes), free(old);
}

static inline rb_frame_ *rb_new_frame_(rb_producer *p, bool is_end) {
    rb_frame_ *frame = p->spare;
    if (frame)
        p->spare = frame->next;
    else if (!(frame = (rb_frame_ *)calloc(1, sizeof *frame + p->field_count * sizeof(rb_span_))))
        return NULL;
    frame->next = NULL, frame->keys = 0, frame->note_end = INT64_MAX, frame->spans = (rb_span_ *)(frame + 1);
    frame->note.frames = !is_end, frame->note.flags = 0;
    rb_empty_(&frame->details);
    return frame;
}

static inline void rb_recycle_(rb_producer *p, rb_frame_ *frame) {
    if (frame->copy) free(frame->copy), frame->copy = NULL;
    rb_hold_info_(&frame->info, NULL);
    frame->next = p->spare, p->spare = frame;
}

/* Points a frame at memory of its own, and copies its bytes there if it `has_bytes` yet. */
static inline bool rb_move_to_heap_(rb_producer *p, rb_frame_ *frame, bool has_bytes) {
    size_t size = 1;
    if (frame->copy || !frame->note.frames) return true;
    for (size_t at = 0; at < p->field_count; at++) size += frame->spans[at].bytes + 15;
    char *to = frame->copy = (char *)malloc(size);
    for (size_t at = 0; to && at < p->field_count; at++) {
        rb_span_ *span = &frame->spans[at];
        if (has_bytes) memcpy(to, span->data, span->bytes);
        span->data = to, to += (span->bytes + 15) / 16 * 16;
    }
    return frame->copy;
}

static inline void rb_enqueue_(rb_producer *p, rb_frame_ *frame) {
    frame->note.seq = p->seq, p->seq += frame->note.frames;
    *(p->oldest ? &p->newest->next : &p->oldest) = frame;
    p->newest = frame;
    if (!p->owed) p->owed = frame;
}

/* Drops the owed frames with seqs from `first` to below `stop`, but no end. The daemon counts them as a gap. */
static inline void rb_give_up_(rb_producer *p, int64_t first, int64_t stop) {
    bool is_owed = false;
    for (rb_frame_ **link = &p->oldest, *frame; (frame = *link);) {
        is_owed = is_owed || frame == p->owed;
        if (is_owed && frame->note.frames && frame->note.seq >= first && frame->note.seq < stop) {
            if (frame == p->owed) p->owed = frame->next;
            *link = frame->next, p->dropped++;
            rb_recycle_(p, frame);
        } else {
            p->newest = frame, link = &frame->next;
        }
    }
}

/* Takes in the daemon's progress, and lets go of the frames that it is done with. */
static inline void rb_refresh_(rb_producer *p) {
    if (!p->state.start) return;
    int64_t published = rb_load_(p, RB_PUBLISHED_), failed = rb_load_(p, RB_FAILED_);
    if (published > p->published) p->confirmed_at = rb_now_();
    p->dropped += rb_max_(0, failed - p->failed);
    p->published = published, p->failed = failed;
    p->received = rb_load_(p, RB_RECEIVED_), p->ended = rb_load_(p, RB_ENDED_), p->read = rb_load_(p, RB_READ_);
    for (rb_frame_ *frame; (frame = p->oldest);) {
        if (frame->note.seq >= published && (frame->note.frames || frame->note.seq > p->ended)) break;
        if (frame == p->owed)
            p->owed = frame->next;
        else
            p->in_flight -= frame->note.frames;
        p->oldest = frame->next;
        rb_recycle_(p, frame);
    }
}

static inline size_t rb_info_bytes_(const rb_producer *p, const rb_info_ *info) {
    return info && (info != p->info_sent || p->lacks_info) ? info->packed.size : 0;
}

static inline size_t rb_details_bytes_(const rb_producer *p, const rb_frame_ *frame) {
    size_t size = frame->details.size + rb_info_bytes_(p, frame->info);
    return size ? 1 + size : 0;
}

static inline bool rb_note_fits_(const rb_producer *p, size_t details_bytes) {
    return (size_t)(p->written - p->read) + sizeof(rb_note_) + details_bytes <= p->notes.size;
}

static inline bool rb_has_room_(rb_producer *p, size_t frames, size_t details_bytes) {
    return p->state.start && p->in_flight + frames <= p->depth && rb_note_fits_(p, details_bytes);
}

static inline void rb_stop_writing_(rb_producer *p) {
    if (p->state.start) rb_store_(p, RB_WRITING_, 0);
}

/* Points a frame at its place in the ring, if the daemon has given slots there, or else in the lane. */
static inline void rb_place_(rb_producer *p, rb_frame_ *frame, rb_span_ *spans) {
    bool in_ring = p->fields[0].ring.start;
    if (in_ring) {
        rb_store_first_(p, RB_WRITING_, 1); /* While it is set, the daemon neither takes slots back nor moves them. */
        in_ring = rb_load_(p, RB_OPEN_);
        for (size_t at = 0; in_ring && at < p->field_count; at++)
            in_ring = p->fields[at].position + (int64_t)spans[at].bytes <= rb_load_(p, RB_LIMITS_ + at);
        if (!in_ring) rb_stop_writing_(p);
    }
    for (size_t at = 0; at < p->field_count; at++) {
        const rb_field_ *field = &p->fields[at];
        const rb_mirror_ *area = in_ring ? &field->ring : &field->lane;
        int64_t position = field->position + (in_ring ? rb_load_(p, RB_SHIFTS_ + at) : 0);
        spans[at].data = area->start + (size_t)position % area->size;
    }
    frame->note.flags = (uint16_t)((frame->note.flags & RB_REDELIVERED_) | (in_ring ? RB_IN_RING_ : 0));
}

static inline void rb_fill_(const rb_producer *p, rb_span_ target, const void *source) {
    if (target.bytes >= RB_STREAMING_BYTES_ && p->streams)
        rb_copy(target.data, source, target.bytes);
    else if (target.bytes)
        memcpy(target.data, source, target.bytes);
}

static inline void rb_count_as_sent_(rb_producer *p, int64_t now) {
    p->owed->sent_at = now, p->in_flight += p->owed->note.frames, p->owed = p->owed->next;
}

/* Hands over the first owed frame, whose bytes are in place and whose note fits. */
static inline void rb_announce_(rb_producer *p, int64_t now) {
    rb_frame_ *frame = p->owed;
    size_t size = rb_details_bytes_(p, frame), info_bytes = rb_info_bytes_(p, frame->info);
    char *to = p->notes.start + (size_t)p->written % p->notes.size;
    frame->note.details_bytes = (uint32_t)size;
    memcpy(to, &frame->note, sizeof(rb_note_));
    to += sizeof(rb_note_);
    if (size) *to++ = (char)(0x80 + frame->keys + (info_bytes != 0));
    if (frame->details.size) memcpy(to, frame->details.bytes, frame->details.size);
    if (info_bytes) {
        memcpy(to + frame->details.size, frame->info->packed.bytes, info_bytes);
        rb_hold_info_(&p->info_sent, frame->info), p->lacks_info = false;
    }
    for (size_t at = 0; frame->note.frames && at < p->field_count; at++)
        p->fields[at].position += (int64_t)(p->converts ? p->fields[at].slot_bytes : frame->spans[at].bytes);
    frame->note_end = p->written += (int64_t)(sizeof(rb_note_) + size);
    rb_count_as_sent_(p, now);
    rb_store_first_(p, RB_WRITTEN_, p->written);
    rb_stop_writing_(p);
    if (rb_load_(p, RB_ASLEEP_) && (!frame->note.frames || frame->note.seq >= rb_load_(p, RB_WAKE_SEQ_))) {
        rb_store_first_(p, RB_ASLEEP_, 0);
        rb_say_(p, "\x91\xa4wake", 6); /* If the socket is full, what is in it wakes the daemon just as well. */
    }
}

static inline void rb_send_owed_(rb_producer *p) {
    for (rb_frame_ *frame; (frame = p->owed) && p->state.start;) {
        if (frame->note.seq < p->received) { /* This daemon has it from an earlier connection. */
            rb_count_as_sent_(p, rb_now_());
            continue;
        }
        if (!rb_has_room_(p, frame->note.frames, rb_details_bytes_(p, frame))) return;
        if (frame->note.frames) {
            rb_span_ targets[RB_MAX_FIELDS];
            memcpy(targets, frame->spans, p->field_count * sizeof *targets);
            rb_place_(p, frame, targets);
            for (size_t at = 0; at < p->field_count; at++) rb_fill_(p, targets[at], frame->spans[at].data);
        }
        rb_announce_(p, rb_now_());
    }
}

/* The connection has broken. Under "block", what was in flight is owed again. Under "overwrite" it would be stale. */
static inline void rb_take_back_(rb_producer *p) {
    rb_refresh_(p);
    p->read_below = 0;
    for (rb_frame_ *frame = p->oldest; frame != p->owed; frame = frame->next) {
        if (frame->note_end <= p->read) p->read_below = frame->note.seq + frame->note.frames;
        frame->note_end = INT64_MAX;
        if (p->blocking) rb_move_to_heap_(p, frame, true);
    }
    rb_refresh_(p); /* Slots in the ring are safe only until the daemon is done with them, so it looks once more. */
    rb_empty_(&p->lost);
    for (rb_frame_ *frame = p->oldest; !p->blocking && frame != p->owed; frame = frame->next)
        if (frame->note.frames) rb_append_(&p->lost, &frame->note.seq, sizeof(int64_t));
    p->owed = p->oldest, p->in_flight = 0;
    if (!p->blocking) rb_give_up_(p, 0, INT64_MAX);
    for (rb_frame_ *frame = p->owed; frame; frame = frame->next)
        if (frame->note.frames && !frame->copy) { /* Memory ran out here. */
            rb_give_up_(p, frame->note.seq, INT64_MAX);
            break;
        }
}

#endif
