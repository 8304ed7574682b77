/* Part of ringbatch.h: finds the daemon, greets it, maps its memory, and waits for its news. */
#ifndef RINGBATCH_SOCKET_H
#define RINGBATCH_SOCKET_H

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "ringbatch_lane.h"

/* -std=c11 hides these. They are the same on x86-64 and ARM64. */
enum { RB_MAP_POPULATE_ = 0x8000, RB_O_PATH_ = 010000000, RB_O_CLOEXEC_ = 02000000 };
#ifndef O_CLOEXEC
int lstat(const char *, struct stat *);
#endif

enum { RB_MILLISECOND_ = 1000000, RB_REDIAL_ = 50 * RB_MILLISECOND_, RB_MAX_MESSAGE_ = 1 << 20 };

/* Returns whether it all fits. */
__attribute__((format(printf, 3, 4))) static inline bool rb_print_(char *to, size_t size, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(to, size, format, arguments);
    va_end(arguments);
    return length >= 0 && (size_t)length < size;
}

static inline const char *rb_variable_(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static inline bool rb_find_folder_(rb_producer *p) {
    const char *chosen = rb_variable_("RINGBATCH_DIR"), *home = rb_variable_("HOME");
    const char *runtime = rb_variable_("XDG_RUNTIME_DIR");
    const char *temporary[] = {rb_variable_("TMPDIR"), rb_variable_("TEMP"), rb_variable_("TMP"), "/tmp", "/var/tmp"};
    if (chosen && home && chosen[0] == '~' && (!chosen[1] || chosen[1] == '/'))
        return rb_print_(p->folder, sizeof p->folder, "%s%s", home, chosen + 1);
    if (chosen) return rb_print_(p->folder, sizeof p->folder, "%s", chosen);
    if (runtime) return rb_print_(p->folder, sizeof p->folder, "%s/ringbatch", runtime);
    size_t at = 0;
    while (at < 4 && (!temporary[at] || access(temporary[at], W_OK))) at++;
    p->folder_is_public = true;
    return rb_print_(p->folder, sizeof p->folder, "%s/ringbatch-%u", temporary[at], (unsigned)getuid());
}

static inline void rb_unmap_(rb_mirror_ *mirror) {
    if (mirror->start) munmap(mirror->start, 2 * mirror->size);
    mirror->start = NULL;
}

static inline bool rb_map_(rb_mirror_ *mirror, int descriptor, size_t size, bool populate) {
    struct stat file;
    errno = EINVAL;
    if (fstat(descriptor, &file) || (size_t)file.st_size < size) return false;
    /* The second half lies past the file's end at first, which only reserves its addresses. */
    int writable = PROT_READ | PROT_WRITE;
    void *start = mmap(NULL, 2 * size, writable, MAP_SHARED | (populate ? RB_MAP_POPULATE_ : 0), descriptor, 0);
    if (start == MAP_FAILED) return false;
    mirror->start = (char *)start, mirror->size = size;
    return mmap(mirror->start + size, size, writable, MAP_SHARED | MAP_FIXED, descriptor, 0) != MAP_FAILED;
}

static inline void rb_close_descriptors_(rb_producer *p) {
    while (p->descriptor_count) close(p->descriptors[--p->descriptor_count]);
}

static inline void rb_hang_up_(rb_producer *p) {
    for (size_t at = 0; at < RB_MAX_FIELDS; at++) rb_unmap_(&p->fields[at].lane), rb_unmap_(&p->fields[at].ring);
    rb_unmap_(&p->state), rb_unmap_(&p->notes);
    rb_close_descriptors_(p);
    if (p->socket >= 0) close(p->socket);
    p->socket = -1, p->congested = false;
    rb_empty_(&p->inbox);
}

/* Returns 0 or an errno. */
static inline int rb_reach_(rb_producer *p) {
    struct sockaddr_un address;
    int folder = -1;
    memset(&address, 0, sizeof address);
    address.sun_family = AF_UNIX;
    bool fits = rb_print_(address.sun_path, sizeof address.sun_path, "%s/%s.sock", p->folder, p->daemon);
    if (!fits) { /* The same file has a shorter name by way of its folder's descriptor. */
        if ((folder = open(p->folder, RB_O_PATH_ | RB_O_CLOEXEC_)) < 0) return errno;
        fits = rb_print_(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%s.sock", folder, p->daemon);
    }
    int failure = fits ? 0 : ENAMETOOLONG;
    if (fits && ((p->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) < 0 ||
                 connect(p->socket, (struct sockaddr *)&address, sizeof address)))
        failure = errno;
    if (folder >= 0) close(folder);
    return failure;
}

/* Says hello, if a daemon is there. */
static inline rb_result rb_dial_(rb_producer *p) {
    struct stat folder;
    if (rb_now_() < p->dial_after) return RB_OK;
    if (p->folder_is_public) { /* Anyone could have made it first. */
        if (lstat(p->folder, &folder)) return RB_OK;
        if (folder.st_uid != getuid())
            return rb_fail_(p, RB_SYSTEM, "%s belongs to another user. Set RINGBATCH_DIR to a folder of your own.",
                            p->folder);
    }
    int failure = rb_reach_(p);
    if (failure) {
        rb_hang_up_(p);
        if (failure == ENOENT || failure == ECONNREFUSED || failure == EAGAIN) return RB_OK;
        const char *advice = failure == EACCES ? " Run as its user, or give it a unix_group of yours." : "";
        return rb_fail_(p, RB_SYSTEM, "can't reach the daemon at %s/%s.sock: %s.%s", p->folder, p->daemon,
                        strerror(failure), advice);
    }
    const char *texts[] = {"op", "produce", "stream", p->stream, "source", p->source, "session", p->session};
    rb_buffer_ *hello = &p->scratch;
    rb_empty_(hello);
    rb_put_map_(hello, 7);
    for (size_t at = 0; at < 8; at++) rb_put_text_(hello, texts[at]);
    rb_put_text_(hello, "seq"), rb_put_integer_(hello, p->published);
    rb_put_text_(hello, "lane"), rb_put_integer_(hello, RB_LANE_PROTOCOL);
    rb_put_text_(hello, "revision"), rb_put_integer_(hello, 1);
    if (hello->failed || !rb_say_(p, hello->bytes, hello->size)) return rb_hang_up_(p), rb_no_memory_(p);
    p->dialled_at = rb_now_();
    return RB_OK;
}

static inline rb_result rb_garbled_(rb_producer *p) {
    return rb_fail_(p, RB_REFUSED, "%s/%s.sock didn't answer in ringbatch's lane protocol %d.", p->folder, p->daemon,
                    RB_LANE_PROTOCOL);
}

static inline char *rb_text_of_(rb_token_ token) {
    char *text = (char *)calloc(1, (size_t)token.number + 1);
    return text ? (char *)memcpy(text, token.text, (size_t)token.number) : NULL;
}

/* Reads one field of a spec, such as "points=float32[n<=9000,3];", and returns what follows it, or NULL. */
static inline char *rb_parse_field_(rb_field_ *field, char *text) {
    size_t length = strcspn(text, "=[");
    if (text[length] == '=') text += length + 1, length = strcspn(text, "[");
    if (!text[length] || length >= sizeof field->form.dtype) return NULL;
    memcpy(field->form.dtype, text, length);
    text += length + 1, length = strcspn(text, "<]");
    if (text[length] == '<' && text[length + 1]) field->axis = text, field->axis_bytes = length, text += length + 2;
    for (field->form.axes = 0; *text != ']'; text += *text == ',') {
        if (field->form.axes == RB_MAX_AXES || *text < '0' || *text > '9') return NULL;
        field->form.shape[field->form.axes++] = (size_t)strtoull(text, &text, 10);
    }
    return text + 1 + (text[1] == ';');
}

/* Learns the stream's fields from the first welcome, and checks that later ones agree. */
static inline rb_result rb_learn_fields_(rb_producer *p, rb_token_ spec, rb_reader_ list) {
    rb_token_ head = rb_next_(&list);
    size_t count = (size_t)head.number;
    if (spec.kind != RB_TEXT_ || head.kind != RB_ARRAY_ || !count || count > RB_MAX_FIELDS) return rb_garbled_(p);
    if (p->spec && (!rb_is_(spec, p->spec) || count != p->field_count))
        return rb_fail_(p, RB_REFUSED, "daemon \"%s\" came back with %.*s, where it had %s. Open a new producer.",
                        p->daemon, (int)spec.number, spec.text, p->spec);
    char *text = p->spec ? p->spec : rb_text_of_(spec), *rest = text;
    if (!text) return rb_no_memory_(p);
    if (!p->spec) memset(p->fields, 0, sizeof p->fields), p->ragged = false;
    for (size_t at = 0; rest && at < count; at++, rb_value_(&list)) {
        rb_field_ *field = &p->fields[at];
        size_t slot_bytes = rb_get_size_(list, "slot_bytes");
        /* Frames that it has checked already must still fit. */
        if (p->spec && (slot_bytes < field->slot_bytes || p->converts != (slot_bytes != 0)))
            return rb_fail_(p, RB_REFUSED, "daemon \"%s\" came back with another convert setting. Open a new producer.",
                            p->daemon);
        field->slot_bytes = slot_bytes;
        if (p->spec) continue;
        field->ragged = rb_get_(list, "ragged").number;
        field->row_bytes = rb_get_size_(list, "row_bytes"), field->most_rows = rb_get_size_(list, "most_rows");
        p->ragged = p->ragged || field->ragged, p->converts = p->fields[0].slot_bytes;
        bool sane = field->row_bytes && field->most_rows && field->most_rows < SIZE_MAX / field->row_bytes;
        rest = sane && p->converts == (slot_bytes != 0) ? rb_parse_field_(field, rest) : NULL;
    }
    if (!rest) return free(text), rb_garbled_(p);
    p->spec = text, p->field_count = count;
    return RB_OK;
}

static inline rb_result rb_map_lane_(rb_producer *p, rb_reader_ layout) {
    const int *lanes = p->descriptors + 2, *rings = lanes + p->field_count;
    rb_reader_ list = rb_find_(layout, "fields");
    rb_next_(&list);
    bool has_ring = rb_get_size_(list, "ring_bytes");
    size_t notes_bytes = rb_get_size_(layout, "notes_bytes"), total = 0;
    if (!p->depth || notes_bytes < 2 * RB_MAX_META_BYTES + 8192) return rb_garbled_(p);
    if (p->descriptor_count < 2 + p->field_count * (has_ring ? 2 : 1)) return rb_garbled_(p);
    bool mapped = rb_map_(&p->state, p->descriptors[0], (size_t)sysconf(_SC_PAGESIZE), false) &&
                  rb_map_(&p->notes, p->descriptors[1], notes_bytes, false);
    for (size_t at = 0; mapped && at < p->field_count; at++, rb_value_(&list)) {
        rb_field_ *field = &p->fields[at];
        size_t lane_bytes = rb_get_size_(list, "lane_bytes"), ring_bytes = rb_get_size_(list, "ring_bytes");
        size_t most = p->converts ? field->slot_bytes : field->row_bytes * field->most_rows;
        if (lane_bytes / p->depth < most || (has_ring && ring_bytes < most)) return rb_garbled_(p);
        /* Without populating, every frame of the first lap would pay for its page faults. */
        mapped = rb_map_(&field->lane, lanes[at], lane_bytes, false) &&
                 (!has_ring || rb_map_(&field->ring, rings[at], ring_bytes, rb_load_(p, RB_OPEN_)));
        field->position = 0, total += has_ring ? ring_bytes : lane_bytes;
    }
    p->streams = total > RB_CACHE_BYTES_;
    return mapped ? RB_OK : rb_fail_(p, RB_SYSTEM, "can't map the stream's shared memory: %s.", strerror(errno));
}

static inline rb_result rb_take_welcome_(rb_producer *p, rb_reader_ welcome) {
    rb_token_ life = rb_get_(welcome, "life"), refusal = rb_get_(welcome, "message");
    rb_reader_ layout = rb_find_(welcome, "lane");
    if (rb_get_(welcome, "error").kind == RB_TEXT_ && refusal.kind == RB_TEXT_)
        return rb_fail_(p, RB_REFUSED, "%.*s", (int)refusal.number, refusal.text);
    if (life.kind != RB_TEXT_) return rb_garbled_(p);
    p->depth = rb_get_size_(welcome, "depth");
    rb_result result = rb_learn_fields_(p, rb_get_(welcome, "spec"), rb_find_(layout, "fields"));
    if (result || (result = rb_map_lane_(p, layout))) return result;
    if (!p->life || !rb_is_(life, p->life)) { /* The last daemon may have passed these on, and this one can't tell. */
        for (rb_frame_ *frame = p->owed; frame; frame = frame->next)
            if (frame->note.frames) frame->note.flags = RB_REDELIVERED_;
        free(p->life);
        if (!(p->life = rb_text_of_(life))) return rb_no_memory_(p);
        p->failed = p->read_below = 0, rb_empty_(&p->lost);
    }
    p->blocking = rb_is_(rb_get_(welcome, "overflow"), "block");
    p->written = 0, p->awaited = -1, p->lacks_info = true, p->dialled_at = rb_now_();
    rb_refresh_(p);
    for (size_t at = 0; at < p->lost.size / sizeof(int64_t); at++) /* The same daemon may have them after all. */
        p->dropped -= ((const int64_t *)(void *)p->lost.bytes)[at] < p->received;
    return RB_OK;
}

/* A daemon hangs up on a frame that it can't take. If it has read a note but lacks that frame, that was the one. */
static inline rb_result rb_find_refused_(rb_producer *p) {
    int64_t read_below = p->read_below;
    p->read_below = 0;
    if (p->received >= read_below) return RB_OK;
    rb_frame_ *frame = p->owed;
    while (frame && (!frame->note.frames || frame->note.seq < p->received)) frame = frame->next;
    if (frame && frame->note.seq < read_below) rb_give_up_(p, frame->note.seq, frame->note.seq + 1);
    p->reported++;
    p->fields[0].checked.axes = RB_MAX_AXES + 1; /* No image has this form, so the next is asked about too. */
    if (*p->reason) return rb_fail_(p, RB_BAD_FRAME, "%s", p->reason);
    return rb_fail_(p, RB_BAD_FRAME,
                    "stream \"%s\" refused a frame of source \"%s\". Check its dtype and shape against the stream's "
                    "convert setting: `ringbatch status %s` has the cause.",
                    p->stream, p->source, p->daemon);
}

/* Adds what has come to the inbox. Returns 0, or an errno once the connection is of no more use. */
static inline int rb_receive_(rb_producer *p) {
    unsigned char bytes[4096];
    size_t control[CMSG_SPACE(253 * sizeof(int)) / sizeof(size_t)]; /* Linux passes no more than 253. */
    struct iovec part = {bytes, sizeof bytes};
    struct msghdr message;
    memset(&message, 0, sizeof message);
    message.msg_iov = &part, message.msg_iovlen = 1;
    message.msg_control = control, message.msg_controllen = sizeof control;
    ssize_t size = recvmsg(p->socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size <= 0) return size && (errno == EAGAIN || errno == EINTR) ? 0 : ECONNRESET;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS)
        for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
            int descriptor;
            memcpy(&descriptor, CMSG_DATA(header) + at, sizeof descriptor);
            if (p->descriptor_count < 2 + 2 * RB_MAX_FIELDS)
                p->descriptors[p->descriptor_count++] = descriptor;
            else
                close(descriptor);
        }
    rb_append_(&p->inbox, bytes, (size_t)size);
    if (message.msg_flags & MSG_CTRUNC) return EMFILE;
    return p->inbox.failed ? ENOMEM : p->inbox.size > RB_MAX_MESSAGE_ ? EMSGSIZE : 0;
}

static inline rb_result rb_break_(rb_producer *p, int failure) {
    bool was_welcomed = p->state.start;
    if (was_welcomed) rb_take_back_(p), p->lost_at = rb_now_();
    rb_hang_up_(p);
    if (!was_welcomed) p->dial_after = rb_now_() + RB_REDIAL_;
    if (failure == ECONNRESET) return rb_dial_(p);
    return rb_fail_(p, RB_SYSTEM, "can't take the answer of daemon \"%s\": %s.", p->daemon, strerror(failure));
}

static inline rb_result rb_read_(rb_producer *p) {
    int failure = rb_receive_(p);
    if (failure) return rb_break_(p, failure);
    if (!p->inbox.size) return RB_OK;
    rb_reader_ rest = {p->inbox.bytes, p->inbox.bytes + p->inbox.size, false}, message = rest;
    rb_result result = RB_OK;
    for (; rb_value_(&rest), !rest.cut_short; message = rest) {
        if (p->state.start) { /* Any message may mean progress. */
            rb_token_ reason = rb_get_(message, "message");
            if (reason.kind == RB_TEXT_)
                rb_print_(p->reason, sizeof p->reason, "%.*s", (int)reason.number, reason.text);
            p->awaited = -1;
        } else if ((result = rb_take_welcome_(p, message))) {
            return rb_hang_up_(p), result;
        } else {
            result = rb_find_refused_(p), *p->reason = 0;
        }
        rb_close_descriptors_(p);
    }
    memmove(p->inbox.bytes, message.at, p->inbox.size = (size_t)(message.end - message.at));
    return result;
}

/* Connects if need be, waits for news, and sends what is owed. It may return before `until`, with no news. */
static inline rb_result rb_pump_(rb_producer *p, int64_t until) {
    rb_result result = p->socket < 0 ? rb_dial_(p) : RB_OK;
    if (result) return result;
    int64_t longest = p->socket < 0 ? (int64_t)RB_REDIAL_ : (int64_t)RB_MILLISECOND_ << 30;
    int64_t wait = rb_min_(rb_max_(until - rb_now_(), 0), longest);
    struct pollfd watched = {p->socket, (short)(p->congested ? POLLIN | POLLOUT : POLLIN), 0};
    poll(&watched, 1, (int)((wait + RB_MILLISECOND_ - 1) / RB_MILLISECOND_));
    p->looked_at = rb_now_(), p->hung_up = watched.revents & POLLHUP;
    if (watched.revents & POLLOUT) p->congested = false;
    if (watched.revents & ~POLLOUT) result = rb_read_(p);
    rb_refresh_(p);
    rb_send_owed_(p);
    return result;
}

/* Like rb_pump_ with no wait, but reads on past a daemon's last messages, to its hang-up. */
static inline rb_result rb_look_(rb_producer *p) {
    rb_result result = rb_pump_(p, 0);
    while (!result && p->state.start && p->hung_up) result = rb_pump_(p, 0);
    return result;
}

#endif
