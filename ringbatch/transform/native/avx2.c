#include "kernels.h"
#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2,f16c")))
#define CONVERT convert_avx2
#include "vectors.h"

INLINE Ints load_bytes(const void *from) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE Ints load_shorts(const void *from) { return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }

INLINE Floats load_groups(const float *line, const int *at) {
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(line + at[0])), _mm_loadu_ps(line + at[4]), 1);
}

INLINE __m128i as_shorts(Ints values) {
    return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
}

INLINE void store_bytes(void *to, Ints values) {
    _mm_storel_epi64(to, _mm_packus_epi16(as_shorts(values), _mm_setzero_si128()));
}

INLINE void store_shorts(void *to, Ints values) { _mm_storeu_si128(to, as_shorts(values)); }
INLINE void store_float16(void *to, Floats values) { _mm_storeu_si128(to, _mm256_cvtps_ph(values, 0)); }

INLINE Floats clamp(Floats values, float most) {
    return _mm256_min_ps(_mm256_max_ps(values, _mm256_setzero_ps()), _mm256_set1_ps(most));
}

INLINE void stream_line(void *to, const void *from) {
    for (int part = 0; part < 2; part++)
        _mm256_stream_si256((__m256i *)to + part, _mm256_loadu_si256((const __m256i *)from + part));
}

INLINE void finish_streaming(void) { _mm_sfence(); }

#include "rows.h"
#endif
