/* Part of ringbatch.h: as much of MessagePack as the protocol needs. It can skip any value. */
#ifndef RINGBATCH_MSGPACK_H
#define RINGBATCH_MSGPACK_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Once it has `failed` to grow, it takes nothing more until it is emptied. */
typedef struct {
    unsigned char *bytes;
    size_t size, capacity;
    bool failed;
} rb_buffer_;

static inline void rb_empty_(rb_buffer_ *buffer) { buffer->size = 0, buffer->failed = false; }

static inline void rb_append_(rb_buffer_ *buffer, const void *data, size_t size) {
    if (!size || buffer->failed) return;
    if (size > buffer->capacity - buffer->size) {
        size_t capacity = 2 * (buffer->size + size) + 64;
        unsigned char *bytes = (unsigned char *)realloc(buffer->bytes, capacity);
        if ((buffer->failed = !bytes)) return;
        buffer->bytes = bytes, buffer->capacity = capacity;
    }
    memcpy(buffer->bytes + buffer->size, data, size);
    buffer->size += size;
}

static inline void rb_put_(rb_buffer_ *buffer, size_t tag, uint64_t value, size_t width) {
    unsigned char bytes[9] = {(unsigned char)tag};
    for (size_t at = 0; at < width; at++) bytes[width - at] = (unsigned char)(value >> 8 * at);
    rb_append_(buffer, bytes, 1 + width);
}

static inline void rb_put_nil_(rb_buffer_ *buffer) { rb_put_(buffer, 0xc0, 0, 0); }

static inline void rb_put_integer_(rb_buffer_ *buffer, int64_t value) {
    bool small = value >= 0 && value < 128;
    rb_put_(buffer, small ? (size_t)value : 0xd3, (uint64_t)value, small ? 0 : 8);
}

static inline void rb_put_real_(rb_buffer_ *buffer, double value) {
    uint64_t bits;
    memcpy(&bits, &value, 8);
    rb_put_(buffer, 0xcb, bits, 8);
}

static inline void rb_put_array_(rb_buffer_ *buffer, size_t count) {
    rb_put_(buffer, count < 16 ? 0x90 | count : 0xdd, count, count < 16 ? 0 : 4);
}

static inline void rb_put_map_(rb_buffer_ *buffer, size_t count) {
    rb_put_(buffer, count < 16 ? 0x80 | count : 0xdf, count, count < 16 ? 0 : 4);
}

static inline void rb_put_text_(rb_buffer_ *buffer, const char *text) {
    size_t size = strlen(text);
    rb_put_(buffer, size < 32 ? 0xa0 | size : 0xdb, size, size < 32 ? 0 : 4);
    rb_append_(buffer, text, size);
}

static inline void rb_put_binary_(rb_buffer_ *buffer, const rb_buffer_ *content) {
    rb_put_(buffer, 0xc6, content->size, 4);
    rb_append_(buffer, content->bytes, content->size);
}

/* How many characters a text has, or SIZE_MAX if it is not UTF-8. */
static inline size_t rb_characters_(const char *text) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    size_t count = 0;
    for (const unsigned char *at = (const unsigned char *)text; *at; count++) {
        uint32_t code = *at++;
        if (code < 0x80) continue;
        if (code < 0xc0 || code > 0xf4) return SIZE_MAX;
        unsigned more = code < 0xe0 ? 1 : code < 0xf0 ? 2 : 3;
        code &= 0x3fu >> more;
        for (unsigned left = more; left; left--) {
            if ((*at & 0xc0) != 0x80) return SIZE_MAX;
            code = code << 6 | (*at++ & 0x3fu);
        }
        if (code < least[more] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) return SIZE_MAX;
    }
    return count;
}

typedef struct {
    const unsigned char *at, *end;
    bool cut_short;
} rb_reader_;

typedef enum { RB_OTHER_, RB_INTEGER_, RB_TEXT_, RB_ARRAY_, RB_MAP_ } rb_kind_;

/* `number` is an integer's or a boolean's value, a text's bytes, or how many entries follow. */
typedef struct {
    rb_kind_ kind;
    int64_t number;
    const char *text;
} rb_token_;

static inline const unsigned char *rb_take_(rb_reader_ *reader, uint64_t size) {
    if (reader->cut_short || size > (uint64_t)(reader->end - reader->at)) {
        reader->cut_short = true;
        return NULL;
    }
    reader->at += size;
    return reader->at - size;
}

static inline uint64_t rb_big_endian_(rb_reader_ *reader, unsigned width) {
    const unsigned char *bytes = rb_take_(reader, width);
    uint64_t value = 0;
    for (unsigned at = 0; bytes && at < width; at++) value = value << 8 | bytes[at];
    return value;
}

static inline rb_token_ rb_token_of_(rb_reader_ *reader, rb_kind_ kind, uint64_t number) {
    rb_token_ token = {kind, (int64_t)number, ""};
    if (kind == RB_TEXT_) token.text = (const char *)rb_take_(reader, number);
    if (kind == RB_OTHER_) rb_take_(reader, number), token.number = 0;
    if (reader->cut_short) token.kind = RB_OTHER_, token.number = 0, token.text = "";
    return token;
}

static inline rb_token_ rb_next_(rb_reader_ *in) {
    unsigned tag = (unsigned)rb_big_endian_(in, 1);
    if (tag < 0x80) return rb_token_of_(in, RB_INTEGER_, tag);
    if (tag < 0xa0) return rb_token_of_(in, tag < 0x90 ? RB_MAP_ : RB_ARRAY_, tag & 15);
    if (tag < 0xc0) return rb_token_of_(in, RB_TEXT_, tag & 31);
    if (tag < 0xc2) return rb_token_of_(in, RB_OTHER_, 0);
    if (tag < 0xc4) return rb_token_of_(in, RB_INTEGER_, tag & 1);
    if (tag < 0xc7) return rb_token_of_(in, RB_OTHER_, rb_big_endian_(in, 1u << (tag - 0xc4)));
    if (tag < 0xca) return rb_token_of_(in, RB_OTHER_, rb_big_endian_(in, 1u << (tag - 0xc7)) + 1);
    if (tag < 0xcc) return rb_token_of_(in, RB_OTHER_, 4u << (tag - 0xca));
    if (tag < 0xd0) return rb_token_of_(in, RB_INTEGER_, rb_big_endian_(in, 1u << (tag - 0xcc)));
    if (tag < 0xd4) {
        uint64_t sign = (uint64_t)1 << ((8u << (tag - 0xd0)) - 1);
        return rb_token_of_(in, RB_INTEGER_, (rb_big_endian_(in, 1u << (tag - 0xd0)) ^ sign) - sign);
    }
    if (tag < 0xd9) return rb_token_of_(in, RB_OTHER_, 1 + (1u << (tag - 0xd4)));
    if (tag < 0xdc) return rb_token_of_(in, RB_TEXT_, rb_big_endian_(in, 1u << (tag - 0xd9)));
    if (tag < 0xe0) return rb_token_of_(in, tag < 0xde ? RB_ARRAY_ : RB_MAP_, rb_big_endian_(in, 2u << (tag & 1)));
    return rb_token_of_(in, RB_INTEGER_, (uint64_t)tag - 256);
}

/* Passes over one whole value, and returns its first token. */
static inline rb_token_ rb_value_(rb_reader_ *reader) {
    rb_token_ first = rb_next_(reader), token = first;
    for (int64_t left = 0; !reader->cut_short; left--, token = rb_next_(reader))
        if (!(left += token.kind == RB_MAP_ ? 2 * token.number : token.kind == RB_ARRAY_ ? token.number : 0)) break;
    return first;
}

static inline bool rb_is_(rb_token_ token, const char *text) {
    return token.kind == RB_TEXT_ && (size_t)token.number == strlen(text) && !memcmp(token.text, text, strlen(text));
}

/* A reader at a key's value. If the map has no such key, all that it reads is RB_OTHER_. */
static inline rb_reader_ rb_find_(rb_reader_ map, const char *key) {
    rb_token_ head = rb_next_(&map);
    for (int64_t left = head.kind == RB_MAP_ ? head.number : 0; left && !map.cut_short; left--) {
        if (rb_is_(rb_value_(&map), key)) return map;
        rb_value_(&map);
    }
    map.cut_short = true;
    return map;
}

static inline rb_token_ rb_get_(rb_reader_ map, const char *key) {
    rb_reader_ value = rb_find_(map, key);
    return rb_next_(&value);
}

/* 0 for a key that is missing, or is no size that memory could have. */
static inline size_t rb_get_size_(rb_reader_ map, const char *key) {
    rb_token_ token = rb_get_(map, key);
    return token.kind == RB_INTEGER_ && token.number > 0 && token.number < (int64_t)1 << 46 ? (size_t)token.number : 0;
}

#endif
