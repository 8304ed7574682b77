/* Part of ringbatch.h: checks a frame against the stream, and sends it. A push is a loan, a copy and a commit. */
#ifndef RINGBATCH_FRAMES_H
#define RINGBATCH_FRAMES_H

#include "ringbatch_calls.h"

/* 0 for a name that is no dtype's. */
static inline size_t rb_item_bytes_(const char *dtype) {
    static const char *const names[] = {"bool",    "uint8",    "int8",    "uint16",    "int16",
                                        "float16", "bfloat16", "uint32",  "int32",     "float32",
                                        "uint64",  "int64",    "float64", "complex64", "complex128"};
    static const size_t sizes[] = {1, 1, 1, 2, 2, 2, 2, 4, 4, 4, 8, 8, 8, 8, 16};
    for (size_t at = 0; dtype && at < sizeof sizes / sizeof *sizes; at++)
        if (!strcmp(dtype, names[at])) return sizes[at];
    return 0;
}

/* SIZE_MAX if it overflows. */
static inline size_t rb_array_bytes_(const char *dtype, const size_t *shape, size_t axes) {
    size_t bytes = rb_item_bytes_(dtype);
    for (size_t at = 0; at < axes; at++)
        if (__builtin_mul_overflow(bytes, shape[at], &bytes)) return SIZE_MAX;
    return bytes;
}

static inline rb_array rb_bytes(const void *data, size_t bytes) {
    rb_array array = {data, bytes, NULL, 0, {0}};
    return array;
}

static inline rb_array rb_image(const void *data, const char *dtype, size_t height, size_t width, size_t channels) {
    rb_array array = {data, 0, dtype, channels ? 3u : 2u, {height, width, channels}};
    array.bytes = rb_array_bytes_(dtype, array.shape, array.axes);
    return array;
}

static inline rb_result rb_misfit_(rb_producer *p, size_t index, const rb_array *array, const char *advice) {
    char came[256] = "", field[40] = "";
    if (array->dtype) rb_print_(came, sizeof came, " of %.20s", array->dtype);
    for (size_t at = 0; at < array->axes; at++)
        rb_print_(came + strlen(came), sizeof came - strlen(came), "%s%zu%s", at ? "," : array->dtype ? "[" : " of [",
                  array->shape[at], at + 1 == array->axes ? "]" : "");
    if (p->field_count > 1) rb_print_(field, sizeof field, " for field %zu", index);
    return rb_fail_(p, RB_BAD_FRAME, "stream \"%s\" takes %s%s, but source \"%s\" sent %zu bytes%s%s. %s", p->stream,
                    p->converts ? "images to convert to " : "", p->spec, p->source, array->bytes, came, field, advice);
}

static inline bool rb_is_whole_(const rb_field_ *field, size_t bytes) {
    if (!field->ragged) return bytes == field->row_bytes;
    return bytes % field->row_bytes == 0 && bytes / field->row_bytes <= field->most_rows;
}

/* Whether an image suits the stream's convert setting is for the daemon to say. */
static inline rb_result rb_check_array_(rb_producer *p, size_t index, const rb_array *array) {
    rb_field_ *field = &p->fields[index];
    const char *dtype = array->dtype ? array->dtype : field->form.dtype;
    char advice[120];
    if (array->axes > RB_MAX_AXES) return rb_fail_(p, RB_MISUSE, "an array has at most %d axes.", RB_MAX_AXES);
    if (array->dtype && !rb_item_bytes_(dtype))
        return rb_misfit_(p, index, array, "Name the dtype as NumPy does, such as \"uint8\" or \"float32\".");
    if (array->axes && array->bytes != rb_array_bytes_(dtype, array->shape, array->axes))
        return rb_misfit_(p, index, array, "Its bytes don't agree with its shape.");
    if (p->converts) memset(&field->given, 0, sizeof field->given);
    if (p->converts && array->axes) {
        strcpy(field->given.dtype, dtype), field->given.axes = array->axes;
        memcpy(field->given.shape, array->shape, array->axes * sizeof(size_t));
        if (array->bytes <= field->slot_bytes) return RB_OK;
        rb_print_(advice, sizeof advice, "The limit is %zu bytes: see convert.max_bytes.", field->slot_bytes);
        return rb_misfit_(p, index, array, advice);
    }
    bool fits = rb_is_whole_(field, array->bytes) && (!array->dtype || !strcmp(dtype, field->form.dtype));
    fits = fits && (!array->axes || array->axes == field->form.axes);
    fits = fits && (!p->converts || array->bytes <= field->slot_bytes);
    for (size_t at = field->ragged; at < array->axes; at++) fits = fits && array->shape[at] == field->form.shape[at];
    if (fits) return RB_OK;
    if (field->ragged)
        rb_print_(advice, sizeof advice, "Send up to %zu rows of %zu bytes.", field->most_rows, field->row_bytes);
    else
        rb_print_(advice, sizeof advice, "Send %zu bytes, as the spec has them.", field->row_bytes);
    return rb_misfit_(p, index, array, p->converts ? "Give an image's dtype and shape with rb_image." : advice);
}

static inline rb_result rb_check_lengths_(rb_producer *p, const rb_span_ *spans) {
    for (size_t at = 1; at < p->field_count; at++)
        for (size_t before = 0; p->fields[at].axis_bytes && before < at; before++) {
            const rb_field_ *a = &p->fields[before], *b = &p->fields[at];
            size_t first = spans[before].bytes / a->row_bytes, second = spans[at].bytes / b->row_bytes;
            if (first != second && a->axis_bytes == b->axis_bytes && !memcmp(a->axis, b->axis, a->axis_bytes))
                return rb_fail_(p, RB_BAD_FRAME,
                                "stream \"%s\" takes %s, but source \"%s\" sent the lengths %zu and %zu. "
                                "They must agree on %.*s.",
                                p->stream, p->spec, p->source, first, second, (int)a->axis_bytes, a->axis);
        }
    return RB_OK;
}

static inline void rb_describe_(const rb_producer *p, rb_frame_ *frame) {
    rb_buffer_ *details = &frame->details;
    frame->keys++;
    rb_put_text_(details, p->converts ? "forms" : "lengths"), rb_put_array_(details, p->field_count);
    for (size_t at = 0; at < p->field_count; at++) {
        const rb_field_ *field = &p->fields[at];
        size_t rows = frame->spans[at].bytes / field->row_bytes;
        if (p->converts) {
            const rb_form_ *form = field->given.axes ? &field->given : &field->form;
            bool has_rows = field->ragged && !field->given.axes;
            rb_put_map_(details, 2), rb_put_text_(details, "dtype"), rb_put_text_(details, form->dtype);
            rb_put_text_(details, "shape"), rb_put_array_(details, form->axes);
            for (size_t axis = 0; axis < form->axes; axis++)
                rb_put_integer_(details, (int64_t)(has_rows && !axis ? rows : form->shape[axis]));
        } else if (field->ragged) {
            rb_put_array_(details, 1), rb_put_integer_(details, (int64_t)rows);
        } else {
            rb_put_nil_(details);
        }
    }
}

/* After an image of a new form, waits for the daemon to take or refuse it, so that this very call can say so. */
static inline rb_result rb_await_verdict_(rb_producer *p, int64_t until) {
    bool is_new = false;
    rb_result result = RB_OK;
    for (size_t at = 0; at < p->field_count; at++) {
        rb_field_ *field = &p->fields[at];
        is_new = is_new || memcmp(&field->given, &field->checked, sizeof field->given);
        field->checked = field->given;
    }
    until = rb_min_(until, rb_now_() + RB_VERDICT_);
    while (is_new && !result && p->socket >= 0 && p->received < p->seq && rb_now_() < until) {
        rb_wake_at_(p, 0);
        result = rb_pump_(p, until);
    }
    return result == RB_BAD_FRAME ? result : RB_OK; /* The next call meets any other failure again. */
}

/* Opens a loan. With no room under "overwrite", its spans point nowhere. */
static inline rb_result rb_lend_(rb_producer *p, const rb_array *arrays, size_t count, const rb_call_ *call) {
    rb_result result = p->spec ? RB_OK : rb_wait_(p, call, RB_CONNECTED_);
    if (result) return result;
    if (!arrays || count != p->field_count)
        return rb_fail_(p, RB_BAD_FRAME, "stream \"%s\" takes %s, but source \"%s\" sent %zu arrays. %s", p->stream,
                        p->spec, p->source, arrays ? count : 0, "Give one for each field, in that order.");
    for (size_t at = 0; at < count; at++)
        if ((result = rb_check_array_(p, at, &arrays[at]))) return result;
    if ((result = rb_wait_for_room_(p, call))) return result;
    rb_frame_ *frame = p->loan = rb_new_frame_(p, false);
    if (!frame) return rb_no_memory_(p);
    for (size_t at = 0; at < count; at++) frame->spans[at].data = NULL, frame->spans[at].bytes = arrays[at].bytes;
    if (rb_room_for_next_(p)) rb_place_(p, frame, frame->spans);
    return RB_OK;
}

/* A frame that is sent or refused takes its meta with it. After a timeout, the call can be repeated. */
static inline rb_result rb_forget_meta_(rb_producer *p, rb_result result) {
    if (p && result != RB_TIMEOUT && !p->loan) rb_empty_(&p->meta);
    return result;
}

static inline rb_result rb_send_loan_(rb_producer *p, int64_t stamp, int64_t now, int64_t until) {
    rb_frame_ *frame = p->loan;
    rb_result result = p->ragged ? rb_check_lengths_(p, frame->spans) : RB_OK;
    if (result) return rb_cancel(p), result;
    if (!frame->spans[0].data) return rb_cancel(p), p->seq++, p->dropped++, RB_OK;
    frame->note.stamp = stamp == RB_NOW ? rb_clock_(RB_WALL_CLOCK_) : stamp;
    rb_hold_info_(&frame->info, p->info);
    if (p->meta.size) rb_append_(&frame->details, p->meta.bytes, p->meta.size), frame->keys++;
    if (p->converts || p->ragged) rb_describe_(p, frame);
    bool in_place = !frame->copy && rb_note_fits_(p, rb_details_bytes_(p, frame));
    if (frame->details.failed || (!in_place && !rb_move_to_heap_(p, frame, true)))
        return rb_cancel(p), rb_no_memory_(p);
    p->loan = NULL;
    rb_enqueue_(p, frame);
    if (in_place) {
        rb_announce_(p, now);
    } else { /* There was no room for the loan, or its meta has since outgrown the notes. */
        rb_stop_writing_(p), rb_refresh_(p), rb_send_owed_(p);
        if (p->owed && !p->blocking) return rb_give_up_(p, p->seq - 1, p->seq), RB_OK;
    }
    return p->converts ? rb_await_verdict_(p, until) : RB_OK;
}

static inline rb_result rb_push_arrays(rb_producer *p, const rb_array *arrays, size_t count, int64_t stamp,
                                       double timeout) {
    rb_call_ call;
    rb_result result = rb_begin_(p, &call, timeout);
    if (stamp == RB_NOW) stamp = rb_clock_(RB_WALL_CLOCK_); /* Before any wait. */
    for (size_t at = 0; !result && arrays && at < count; at++)
        if (!arrays[at].data && arrays[at].bytes) result = rb_fail_(p, RB_MISUSE, "the data of array %zu is NULL.", at);
    if (result || (result = rb_lend_(p, arrays, count, &call))) return rb_forget_meta_(p, result);
    for (size_t at = 0; at < count && p->loan->spans[at].data; at++)
        rb_fill_(p, p->loan->spans[at], arrays[at].data);
    return rb_forget_meta_(p, rb_send_loan_(p, stamp, rb_max_(call.began, p->looked_at), call.until));
}

static inline rb_result rb_push(rb_producer *p, const void *data, size_t bytes, int64_t stamp, double timeout) {
    rb_array array = rb_bytes(data, bytes);
    return rb_push_arrays(p, &array, 1, stamp, timeout);
}

static inline rb_result rb_loan_arrays(rb_producer *p, const rb_array *arrays, size_t count, void **memory,
                                       double timeout) {
    rb_call_ call;
    rb_result result = rb_begin_(p, &call, timeout);
    if (!result && !memory) result = rb_fail_(p, RB_MISUSE, "a loan needs somewhere to put its pointers, not NULL.");
    if (!result) result = rb_lend_(p, arrays, count, &call);
    /* With no room, the sensor's loop goes on with a frame that will most likely be dropped. */
    if (!result && !p->loan->spans[0].data && !rb_move_to_heap_(p, p->loan, false))
        rb_cancel(p), result = rb_no_memory_(p);
    for (size_t at = 0; memory && at < count; at++) memory[at] = result ? NULL : p->loan->spans[at].data;
    return rb_forget_meta_(p, result);
}

static inline rb_result rb_loan(rb_producer *p, size_t bytes, void **memory, double timeout) {
    rb_array array = rb_bytes(NULL, bytes);
    return rb_loan_arrays(p, &array, 1, memory, timeout);
}

static inline rb_result rb_lending_(rb_producer *p) {
    if (rb_usable_(p)) return rb_usable_(p);
    return p->loan ? RB_OK : rb_fail_(p, RB_MISUSE, "this producer has no loan open. Call rb_loan first.");
}

static inline rb_result rb_shorten(rb_producer *p, size_t field, size_t bytes) {
    rb_result result = rb_lending_(p);
    if (result) return result;
    if (field >= p->field_count || !p->fields[field].ragged)
        return rb_fail_(p, RB_MISUSE, "field %zu of %s is not ragged, so it can't be shortened.", field, p->spec);
    if (bytes > p->loan->spans[field].bytes || !rb_is_whole_(&p->fields[field], bytes))
        return rb_fail_(p, RB_MISUSE, "a loan of %zu bytes, in rows of %zu, can't be shortened to %zu.",
                        p->loan->spans[field].bytes, p->fields[field].row_bytes, bytes);
    p->loan->spans[field].bytes = bytes;
    memset(&p->fields[field].given, 0, sizeof(rb_form_));
    return RB_OK;
}

static inline rb_result rb_commit(rb_producer *p, int64_t stamp) {
    rb_result result = rb_lending_(p);
    return result ? result : rb_forget_meta_(p, rb_send_loan_(p, stamp, rb_now_(), INT64_MAX));
}

#endif
