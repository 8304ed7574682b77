/* Vectors of LANES values, for functions marked TARGET. The file that includes this defines both. */
#include <stdint.h>
#include <string.h>

#define INLINE TARGET static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

/* Within each group of four lanes, takes lanes 0 to 3 of `a`, and 4 to 7 from `b`. */
#define LANE(group, i) (4 * (group) + ((i) < 4 ? (i) : LANES + (i) - 4))
#define GROUP(group, i, j, k, l) LANE(group, i), LANE(group, j), LANE(group, k), LANE(group, l)
#if LANES == 4
#define GROUPS(...) GROUP(0, __VA_ARGS__)
#elif LANES == 8
#define GROUPS(...) GROUP(0, __VA_ARGS__), GROUP(1, __VA_ARGS__)
#else
#define GROUPS(...) GROUP(0, __VA_ARGS__), GROUP(1, __VA_ARGS__), GROUP(2, __VA_ARGS__), GROUP(3, __VA_ARGS__)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, GROUPS(__VA_ARGS__))
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Ints){GROUPS(__VA_ARGS__)})
#endif

/* Each set of instructions has its own of these. No address need be aligned, but for `stream_line`. */

INLINE Ints load_bytes(const void *from);
INLINE Ints load_shorts(const void *from);
/* Group `n` gets the four floats that start at `line[at[4 * n]]`. */
INLINE Floats load_groups(const float *line, const int *at);
/* The values are within the range of what is stored. */
INLINE void store_bytes(void *to, Ints values);
INLINE void store_shorts(void *to, Ints values);
INLINE void store_float16(void *to, Floats values);
/* NaN becomes 0. */
INLINE Floats clamp(Floats values, float most);
/* Copies a cache line's 64 bytes. Other cores may not see them before `finish_streaming`. */
INLINE void stream_line(void *to, const void *from);
INLINE void finish_streaming(void);

INLINE Ints load_ints(const void *from) {
    Ints values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store_floats(void *to, Floats values) { memcpy(to, &values, sizeof values); }
INLINE Floats as_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Ints choose(Ints mask, Ints set, Ints clear) { return (mask & set) | (~mask & clear); }

/* Each group of four lanes, in the four vectors, is a square of four by four. */
INLINE void transpose_groups(Floats v[4]) {
    Floats low = SHUFFLE(v[0], v[1], 0, 4, 1, 5), high = SHUFFLE(v[2], v[3], 0, 4, 1, 5);
    Floats later_low = SHUFFLE(v[0], v[1], 2, 6, 3, 7), later_high = SHUFFLE(v[2], v[3], 2, 6, 3, 7);
    v[0] = SHUFFLE(low, high, 0, 1, 4, 5), v[1] = SHUFFLE(low, high, 2, 3, 6, 7);
    v[2] = SHUFFLE(later_low, later_high, 0, 1, 4, 5), v[3] = SHUFFLE(later_low, later_high, 2, 3, 6, 7);
}
