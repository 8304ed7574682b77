/* Part of ringbatch.h: the streaming copy.
 * A ring is far larger than any cache, so ordinary stores would first fetch every line that they replace. */
#ifndef RINGBATCH_COPY_H
#define RINGBATCH_COPY_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>

/* The processor's own prefetcher stops at each page's end. A prefetch past the source's end is harmless. */
#define RB_READ_AHEAD_ 2048
#define RB_COPY_LINES(name, feature, type, load, store)                                                 \
    __attribute__((target(feature))) static inline void name(char *to, const char *from, size_t size) { \
        for (size_t line = 0; line < size; line += 64) {                                                \
            __builtin_prefetch((const void *)((uintptr_t)from + line + RB_READ_AHEAD_));                \
            for (size_t at = line; at < line + 64; at += sizeof(type))                                  \
                store((type *)(to + at), load((const type *)(from + at)));                              \
        }                                                                                               \
    }
RB_COPY_LINES(rb_lines_avx512_, "avx512f", __m512i, _mm512_loadu_si512, _mm512_stream_si512)
RB_COPY_LINES(rb_lines_avx_, "avx", __m256i, _mm256_loadu_si256, _mm256_stream_si256)
RB_COPY_LINES(rb_lines_sse2_, "sse2", __m128i, _mm_loadu_si128, _mm_stream_si128)

static inline void rb_lines_(char *to, const char *from, size_t size) {
    if (__builtin_cpu_supports("avx512vbmi2")) /* Earlier processors slow their clock for AVX-512. */
        rb_lines_avx512_(to, from, size);
    else if (__builtin_cpu_supports("avx"))
        rb_lines_avx_(to, from, size);
    else
        rb_lines_sse2_(to, from, size);
    _mm_sfence(); /* Else a later store, which announces the frame, could be seen first. */
}
#elif defined(__aarch64__)
#include <arm_neon.h>

static inline void rb_lines_(char *to, const char *from, size_t size) {
    for (size_t at = 0; at < size; at += 32) {
        uint8x16_t low = vld1q_u8((const uint8_t *)from + at), high = vld1q_u8((const uint8_t *)from + at + 16);
        __asm__ volatile("stnp %q0, %q1, [%2]" : : "w"(low), "w"(high), "r"(to + at) : "memory");
    }
    __asm__ volatile("dmb ishst" : : : "memory");
}
#else
static inline void rb_lines_(char *to, const char *from, size_t size) { memcpy(to, from, size); }
#endif

#define RB_STRETCH_ ((size_t)1 << 20) /* Its pages fit the processor's table of recent ones. */

/* Like memcpy, but whole cache lines are written past the cache. */
static inline void rb_copy(void *target, const void *source, size_t size) {
    char *to = (char *)target;
    const char *from = (const char *)source;
    size_t head = -(uintptr_t)to % 64;
    if (head > size) head = size;
    size_t lines = (size - head) / 64 * 64;
    memcpy(to, from, head);
    for (size_t done = 0, part; done < lines; done += part) {
        part = lines - done < RB_STRETCH_ ? lines - done : RB_STRETCH_;
        /* A store stalls while its page is looked up. Asked for together, the pages are looked up side by side. */
        for (size_t page = 0; page < part; page += 4096) __builtin_prefetch(to + head + done + page, 0, 0);
        rb_lines_(to + head + done, from + head + done, part);
    }
    memcpy(to + head + lines, from + head + lines, size - head - lines);
}

#endif
