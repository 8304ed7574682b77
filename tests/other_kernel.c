/* Preloaded, this gives a process the rules of another kernel: pages of PAGE bytes, and with OLD, Linux 5.10's mremap. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FIXED = 0x10, PRIVATE_ZEROS = 0x22, MOVE_TO_AND_KEEP = 6 };
static uintptr_t taken;

static long refused(void) { return errno = EINVAL, -1; }
static int hits_taken(uintptr_t start, size_t size) { return taken && taken - start < size; }

int getpagesize(void) { return PAGE; }

long sysconf(int name) {
    long (*real)(int) = dlsym(RTLD_NEXT, "sysconf");
    return name == _SC_PAGESIZE ? PAGE : real(name);
}

long mmap(uintptr_t start, size_t size, int access, int flags, int fd, long offset) {
    if (flags & FIXED && hits_taken(start, size)) abort();
    if (!(flags & FIXED)) start = (syscall(SYS_mmap, 0, size + 2 * PAGE, 0, PRIVATE_ZEROS, -1, 0) + PAGE) & -(long)PAGE;
    return (start | offset) % PAGE ? refused() : syscall(SYS_mmap, start, size, access, flags | FIXED, fd, offset);
}

int munmap(uintptr_t start, size_t size) {
    if (hits_taken(start, size)) abort();
    return syscall(SYS_munmap, start, size);
}

/* The old kernel frees the target before it refuses. Here another thread always takes it at once. */
long mremap(uintptr_t from, size_t size, size_t new_size, int flags, uintptr_t to) {
    if ((flags & MOVE_TO_AND_KEEP) != MOVE_TO_AND_KEEP) return syscall(SYS_mremap, from, size, new_size, flags, to);
    if (OLD) taken = to;
    return OLD || (from | to) % PAGE ? refused() : syscall(SYS_mremap, from, size, new_size, flags, to);
}
