/* Compares the streaming copy with memcpy at every alignment, with a source that ends where its memory does. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <sys/mman.h>

#include <ringbatch_copy.h>

enum { SPAN = 1 << 16 };
static _Alignas(64) char ours[SPAN + 256], theirs[SPAN + 256];

static int differs(void (*copy)(char *, const char *, size_t), size_t offset, const char *end, size_t size) {
    memset(ours, 255, offset + size + 128), memset(theirs, 255, offset + size + 128);
    copy(ours + offset, end - size, size), memcpy(theirs + offset, end - size, size);
    return memcmp(ours, theirs, offset + size + 128) != 0;
}

static void whole_copy(char *to, const char *from, size_t size) { rb_copy(to, from, size); }

int main(void) {
    char *source = mmap(NULL, 2 * SPAN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *end = source + SPAN;
    int wrong = mprotect(end, SPAN, PROT_NONE), copies = 0;
    for (size_t at = 0; at < SPAN; at++) source[at] = (char)(at % 251);
    for (size_t offset = 0; offset < 128; offset++)
        for (size_t size = 0; size < SPAN; size += size < 300 ? 1 : size + 1, copies++)
            wrong += differs(whole_copy, offset, end, size);
#if defined(__x86_64__) /* The copies that this processor would not choose. */
    wrong += differs(rb_lines_sse2_, 64, end - 3, 4096);
    wrong += __builtin_cpu_supports("avx") && differs(rb_lines_avx_, 64, end - 3, 4096);
    wrong += __builtin_cpu_supports("avx512f") && differs(rb_lines_avx512_, 64, end - 3, 4096);
#endif
    printf("%d wrong of %d\n", wrong, copies);
    return wrong != 0;
}
