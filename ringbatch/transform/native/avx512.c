#include "kernels.h"
#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f")))
#define CONVERT convert_avx512
#include "vectors.h"

INLINE Ints load_bytes(const void *from) { return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE Ints load_shorts(const void *from) { return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }

INLINE Floats load_groups(const float *line, const int *at) {
    __m512 groups = _mm512_castps128_ps512(_mm_loadu_ps(line + at[0]));
    groups = _mm512_insertf32x4(groups, _mm_loadu_ps(line + at[4]), 1);
    groups = _mm512_insertf32x4(groups, _mm_loadu_ps(line + at[8]), 2);
    return _mm512_insertf32x4(groups, _mm_loadu_ps(line + at[12]), 3);
}

/* Takes `window[at]` for each lane, where `at` is below WINDOW. */
#define WINDOW 64
INLINE Floats pick_in_window(const float *window, Ints at) {
    __m512 low = _mm512_permutex2var_ps(_mm512_loadu_ps(window), (__m512i)at, _mm512_loadu_ps(window + 16));
    __m512 high = _mm512_permutex2var_ps(_mm512_loadu_ps(window + 32), (__m512i)at, _mm512_loadu_ps(window + 48));
    return _mm512_mask_blend_ps(_mm512_test_epi32_mask((__m512i)at, _mm512_set1_epi32(32)), low, high);
}

INLINE void store_bytes(void *to, Ints values) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)values)); }
INLINE void store_shorts(void *to, Ints values) { _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)values)); }

INLINE void store_float16(void *to, Floats values) {
    _mm256_storeu_si256(to, _mm512_maskz_cvtps_ph(0xffff, values, 0));
}

INLINE Floats clamp(Floats values, float most) {
    return _mm512_min_ps(_mm512_max_ps(values, _mm512_setzero_ps()), _mm512_set1_ps(most));
}

INLINE void stream_line(void *to, const void *from) { _mm512_stream_si512(to, _mm512_loadu_si512(from)); }
INLINE void finish_streaming(void) { _mm_sfence(); }

#include "rows.h"
#endif
