/* The ranges of addresses that the GPUs know of, and which GPU may touch each. */
#include "gpu.h"

static Range *ranges;

Range *add_range(Kind kind, uintptr_t start, size_t size, int device) {
    Range *range = malloc(sizeof *range);
    *range = (Range){kind, start, size, device, -1, 0, ranges};
    return ranges = range;
}

Range *find_range(Kind kind, uintptr_t start, size_t size) {
    for (Range *range = ranges; range; range = range->next)
        if (range->kind == kind && start < range->start + range->size && range->start < start + size) return range;
    return NULL;
}

Range *device_range(uintptr_t address) { return find_range(MAPPED, address, 1) ?: find_range(ALLOCATED, address, 1); }

int inside(Kind kind, uintptr_t start, size_t size) {
    Range *range = find_range(kind, start, 1);
    return range && start + size <= range->start + range->size;
}

CUresult remove_range(Kind kind, uintptr_t start) {
    Range *range = find_range(kind, start, 1), **link = &ranges;
    REQUIRE(range && range->start == start);
    REQUIRE(kind == RESERVED || !work_touches(start, range->size));
    while (*link != range) link = &(*link)->next;
    *link = range->next;
    free(range);
    return OK;
}

/* Enabling peer access opens what cudaMalloc gave. Mapped memory is opened only by cuMemSetAccess. */
int can_access(int device, uintptr_t address) {
    Range *range = device_range(address);
    if (!range) return find_range(PINNED, address, 1) != NULL;
    if (range->kind == MAPPED) return range->access >> device & 1;
    return range->device == device || peer_enabled[device][range->device];
}

size_t free_memory(void) { return free_megabytes ? (size_t)free_megabytes << 20 : TOTAL_MEMORY; }
