/* Part of ringbatch.h: opening and closing, how long a call waits, and meta and info. */
#ifndef RINGBATCH_CALLS_H
#define RINGBATCH_CALLS_H

#include <sys/utsname.h>

#include "ringbatch_socket.h"

enum {
    RB_LOOK_PAUSE_ = 10 * RB_MILLISECOND_, /* No thread watches the socket, so a call does when this has passed. */
    /* Under "overwrite", a burst may wait for a daemon that is less than RB_LATE_ behind, or has just made progress. */
    RB_LATE_ = 100 * RB_MILLISECOND_,
    RB_BUSY_ = 20 * RB_MILLISECOND_,
    RB_VERDICT_ = 1000 * RB_MILLISECOND_, /* How long an image of a new form waits for the daemon's check. */
    RB_FORM_BYTES_ = 112                  /* The most that a field's form or length takes in a note. */
};

/* ---- Opening ---- */

static inline bool rb_is_name_(const char *name, const char *punctuation) {
    if (!name || !*name || rb_characters_(name) > 64) return false;
    for (; *name; name++) {
        bool letter = (*name | 32) >= 'a' && (*name | 32) <= 'z', digit = *name >= '0' && *name <= '9';
        if (!letter && !digit && !(*name & 0x80) && !strchr(punctuation, *name)) return false;
    }
    return true;
}

static inline rb_result rb_name_(rb_producer *p, const char *daemon, const char *stream, const char *source) {
    static unsigned opened;
    unsigned number = __atomic_fetch_add(&opened, 1, __ATOMIC_RELAXED);
    struct utsname host;
    const char *advice = daemon && strchr(daemon, ':') ? " ringbatch.h reaches only this host." : "";
    if (!rb_is_name_(daemon, "_-."))
        return rb_fail_(p, RB_MISUSE, "a daemon name is 1 to 64 letters, digits or any of _ - ., not \"%.200s\".%s",
                        daemon ? daemon : "", advice);
    if (!rb_is_name_(stream, "_-./"))
        return rb_fail_(p, RB_MISUSE, "a stream name is 1 to 64 letters, digits or any of _ - . /, not \"%.200s\".",
                        stream ? stream : "");
    if (source && rb_characters_(source) > 256)
        return rb_fail_(p, RB_MISUSE, "source must be UTF-8 text of at most 256 characters.");
    if (!rb_find_folder_(p)) return rb_fail_(p, RB_MISUSE, "the path of the sockets' folder is too long.");
    rb_print_(p->daemon, sizeof p->daemon, "%s", daemon), rb_print_(p->stream, sizeof p->stream, "%s", stream);
    if (source)
        rb_print_(p->source, sizeof p->source, "%s", source);
    else
        rb_print_(p->source, sizeof p->source, "%s-%d-c%u", uname(&host) ? "" : host.nodename, (int)getpid(), number);
    rb_print_(p->session, sizeof p->session, "%016llx%08x%016zx", (unsigned long long)rb_clock_(RB_WALL_CLOCK_),
              (unsigned)getpid(), (size_t)p);
    return RB_OK;
}

static inline rb_producer *rb_open(const char *daemon, const char *stream, const char *source) {
    rb_producer *p = (rb_producer *)calloc(1, sizeof *p);
    if (p) p->socket = -1, p->unusable = rb_name_(p, daemon, stream, source);
    return p;
}

static inline const char *rb_spec(const rb_producer *p) { return p && p->spec ? p->spec : ""; }
static inline const char *rb_error(const rb_producer *p) { return p ? p->error : "rb_open found no memory."; }
static inline int64_t rb_dropped(rb_producer *p) { return p ? (rb_refresh_(p), p->dropped) : 0; }
static inline rb_result rb_usable_(const rb_producer *p) { return p ? p->unusable : RB_SYSTEM; }

/* ---- Waiting ---- */

typedef struct {
    double timeout;
    int64_t began, until;
} rb_call_;

/* The coarse clock is the steady one as of its last tick. It is cheaper to read, and will do if there's no timeout. */
static inline rb_result rb_begin_(rb_producer *p, rb_call_ *call, double timeout) {
    call->timeout = timeout, call->began = rb_clock_(timeout < 0 ? RB_COARSE_CLOCK_ : RB_STEADY_CLOCK_);
    call->until = timeout >= 0 && timeout < 1e9 ? call->began + (int64_t)(timeout * 1e9) : INT64_MAX;
    if (rb_usable_(p)) return rb_usable_(p);
    if (p->loan) return rb_fail_(p, RB_MISUSE, "this producer has a loan open. Call rb_commit or rb_cancel first.");
    if (!(timeout >= 0) && !(timeout >= RB_NO_TIMEOUT && timeout <= RB_NO_TIMEOUT))
        return rb_fail_(p, RB_MISUSE, "timeout must be seconds, 0 or more, or RB_NO_TIMEOUT, not %g.", timeout);
    return call->began - p->looked_at > RB_LOOK_PAUSE_ ? rb_look_(p) : RB_OK;
}

static inline rb_result rb_timed_out_(rb_producer *p, const rb_call_ *call) {
    if (!p->state.start)
        return rb_fail_(p, RB_TIMEOUT, "no answer within %g s from daemon \"%s\" at %s/%s.sock. %s", call->timeout,
                        p->daemon, p->folder, p->daemon, "Is `ringbatch serve` running?");
    return rb_fail_(p, RB_TIMEOUT, "%zu frames were still in flight after %g s: %s.", p->in_flight, call->timeout,
                    p->blocking ? "a consumer is slow or absent" : "the daemon is busy or frozen");
}

static inline void rb_ask_for_room_(rb_producer *p) {
    bool is_full = p->in_flight >= p->depth && p->oldest;
    rb_wake_at_(p, is_full ? p->oldest->note.seq + rb_max_(1, (int64_t)p->depth / 2) : 0);
}

typedef enum { RB_CONNECTED_, RB_NONE_OWED_, RB_ALL_PUBLISHED_ } rb_goal_;

static inline rb_result rb_wait_(rb_producer *p, const rb_call_ *call, rb_goal_ goal) {
    rb_result result = rb_look_(p);
    for (bool late = false; !result; late = rb_now_() >= call->until) {
        if (goal == RB_CONNECTED_ ? !!p->state.start : !(goal == RB_NONE_OWED_ ? p->owed : p->oldest)) return RB_OK;
        if (late) return rb_timed_out_(p, call);
        if (p->owed)
            rb_ask_for_room_(p);
        else if (p->oldest)
            rb_wake_at_(p, p->newest->note.seq + p->newest->note.frames);
        result = rb_pump_(p, call->until);
    }
    return result;
}

/* When a frame stops waiting for room. */
static inline int64_t rb_overdue_(const rb_producer *p, const rb_call_ *call) {
    if (p->blocking) return call->until;
    int64_t since = p->oldest != p->owed ? p->oldest->sent_at : p->dialled_at;
    if (call->timeout < 0) return rb_max_(since + RB_LATE_, p->confirmed_at + RB_BUSY_);
    return call->until == INT64_MAX ? INT64_MAX : call->until - rb_max_(0, call->began - rb_max_(since, p->lost_at));
}

static inline bool rb_room_for_next_(rb_producer *p) {
    size_t described = p->converts || p->ragged ? p->field_count * RB_FORM_BYTES_ : 0;
    return !p->owed && rb_has_room_(p, 1, 32 + described + p->meta.size + rb_info_bytes_(p, p->info));
}

/* Under "overwrite" there may still be no room on return. */
static inline rb_result rb_wait_for_room_(rb_producer *p, const rb_call_ *call) {
    if (rb_room_for_next_(p)) return RB_OK;
    rb_refresh_(p), rb_send_owed_(p);
    for (bool late = false; !rb_room_for_next_(p); late = rb_now_() >= rb_overdue_(p, call)) {
        if (late) return p->blocking ? rb_timed_out_(p, call) : RB_OK;
        rb_ask_for_room_(p);
        rb_result result = rb_pump_(p, rb_overdue_(p, call));
        if (result) return result;
    }
    return RB_OK;
}

static inline rb_result rb_connect(rb_producer *p, double timeout) {
    rb_call_ call;
    rb_result result = rb_begin_(p, &call, timeout);
    return result ? result : rb_wait_(p, &call, RB_CONNECTED_);
}

static inline rb_result rb_flush(rb_producer *p, double timeout) {
    rb_call_ call;
    rb_result result = rb_begin_(p, &call, timeout);
    if (result || (result = rb_wait_(p, &call, RB_ALL_PUBLISHED_))) return result;
    rb_tell_of_drops_(p);
    long long dropped = p->dropped - p->reported;
    p->reported = p->dropped;
    if (dropped <= 0) return RB_OK;
    const char *slow = "was slow or out of reach. To wait instead, give a timeout, or the stream overflow = \"block\".";
    return rb_fail_(p, RB_DROPPED, "%lld frames were dropped, as daemon \"%s\" %s", dropped, p->daemon,
                    p->failed ? "couldn't write some. `ringbatch status` says why." : slow);
}

static inline rb_result rb_end(rb_producer *p, double timeout) {
    rb_call_ call;
    rb_result result = rb_begin_(p, &call, timeout);
    if (result || (!p->spec && (result = rb_wait_(p, &call, RB_CONNECTED_)))) return result;
    if (!p->oldest || p->newest->note.frames || p->newest->note.seq != p->seq) {
        rb_frame_ *end = rb_new_frame_(p, true);
        if (!end) return rb_no_memory_(p);
        end->note.stamp = 0;
        rb_enqueue_(p, end), rb_send_owed_(p);
    }
    return rb_wait_(p, &call, RB_NONE_OWED_);
}

static inline void rb_cancel(rb_producer *p) {
    if (p && p->loan) rb_stop_writing_(p), rb_recycle_(p, p->loan), rb_empty_(&p->meta), p->loan = NULL;
}

static inline rb_result rb_close(rb_producer *p, double timeout) {
    rb_call_ call;
    rb_result result = rb_usable_(p);
    if (!p) return result;
    rb_cancel(p), rb_refresh_(p);
    /* The daemon empties a lane even after its producer has gone, so this need not wait for a consumer. */
    if (p->oldest && !(result = rb_begin_(p, &call, timeout)))
        result = rb_wait_(p, &call, p->blocking ? RB_NONE_OWED_ : RB_ALL_PUBLISHED_);
    rb_tell_of_drops_(p), rb_hang_up_(p);
    for (rb_frame_ *frame; (frame = p->oldest);) p->oldest = frame->next, rb_recycle_(p, frame);
    for (rb_frame_ *frame; (frame = p->spare);) p->spare = frame->next, free(frame->details.bytes), free(frame);
    rb_hold_info_(&p->info, NULL), rb_hold_info_(&p->info_sent, NULL);
    free(p->inbox.bytes), free(p->lost.bytes), free(p->meta.bytes), free(p->scratch.bytes);
    free(p->spec), free(p->life), free(p);
    return result;
}

/* ---- Meta and info ---- */

static inline rb_item rb_item_of_(const char *key, char kind, int64_t integer, double real, const void *values,
                                  size_t count) {
    rb_item item = {key, kind, integer, real, values, count};
    return item;
}

static inline rb_item rb_integer(const char *key, int64_t value) { return rb_item_of_(key, 'i', value, 0, "", 0); }
static inline rb_item rb_real(const char *key, double value) { return rb_item_of_(key, 'r', 0, value, "", 0); }
static inline rb_item rb_text(const char *key, const char *utf8) { return rb_item_of_(key, 't', 0, 0, utf8, 0); }

static inline rb_item rb_reals(const char *key, const double *values, size_t count) {
    return rb_item_of_(key, 'l', 0, 0, count ? (const void *)values : "", count);
}

/* Replaces `packed` with `what` as a key, and the items as its value. */
static inline rb_result rb_pack_items_(rb_producer *p, rb_buffer_ *packed, const char *what, const rb_item *items,
                                       size_t count) {
    rb_buffer_ *map = &p->scratch;
    rb_empty_(packed), rb_empty_(map), rb_put_map_(map, count);
    for (size_t at = 0; at < count && map->size <= RB_MAX_META_BYTES; at++) {
        const rb_item *item = items ? &items[at] : NULL;
        if (!item || !item->key || !item->values_)
            return rb_fail_(p, RB_MISUSE, "item %zu of %s has a NULL.", at, what);
        const char *text = item->kind_ == 't' ? (const char *)item->values_ : "";
        if (rb_characters_(item->key) == SIZE_MAX || rb_characters_(text) == SIZE_MAX)
            return rb_fail_(p, RB_BAD_FRAME, "item %zu of %s has text that is not UTF-8.", at, what);
        rb_put_text_(map, item->key);
        switch (item->kind_) {
            case 'i': rb_put_integer_(map, item->integer_); break;
            case 'r': rb_put_real_(map, item->real_); break;
            case 't': rb_put_text_(map, text); break;
            default:
                rb_put_array_(map, item->count_);
                for (size_t index = 0; index < item->count_ && map->size <= RB_MAX_META_BYTES; index++)
                    rb_put_real_(map, ((const double *)item->values_)[index]);
        }
    }
    if (map->size > RB_MAX_META_BYTES)
        return rb_fail_(p, RB_BAD_FRAME, "%s must pack to at most %d bytes. Send larger data as a field.", what,
                        RB_MAX_META_BYTES);
    rb_put_text_(packed, what), rb_put_binary_(packed, map);
    return map->failed || packed->failed ? (rb_empty_(packed), rb_no_memory_(p)) : RB_OK;
}

static inline rb_result rb_set_meta(rb_producer *p, const rb_item *items, size_t count) {
    return rb_usable_(p) ? rb_usable_(p) : rb_pack_items_(p, &p->meta, "meta", items, count);
}

static inline rb_result rb_set_info(rb_producer *p, const rb_item *items, size_t count) {
    if (rb_usable_(p)) return rb_usable_(p);
    rb_info_ *info = (rb_info_ *)calloc(1, sizeof *info);
    if (!info) return rb_no_memory_(p);
    rb_result result = rb_pack_items_(p, &info->packed, "info", items, count);
    if (result) return free(info->packed.bytes), free(info), result;
    rb_hold_info_(&p->info, info);
    return RB_OK;
}

#endif
