#include "kernels.h"
#ifdef __x86_64__
#include <emmintrin.h>

#define LANES 4
#define TARGET
#define CONVERT convert_128
#include "vectors.h"

INLINE Ints widened(__m128i shorts) { return (Ints)_mm_unpacklo_epi16(shorts, _mm_setzero_si128()); }

INLINE Ints load_bytes(const void *from) {
    int bytes;
    memcpy(&bytes, from, sizeof bytes);
    return widened(_mm_unpacklo_epi8(_mm_cvtsi32_si128(bytes), _mm_setzero_si128()));
}

INLINE Ints load_shorts(const void *from) { return widened(_mm_loadl_epi64(from)); }
INLINE Floats load_groups(const float *line, const int *at) { return _mm_loadu_ps(line + at[0]); }

/* SSE2 packs only signed values, so they are moved into that range and back. */
INLINE __m128i as_shorts(Ints values) {
    return _mm_xor_si128(_mm_packs_epi32((__m128i)(values - 32768), _mm_setzero_si128()), _mm_set1_epi16(-32768));
}

INLINE void store_bytes(void *to, Ints values) {
    int bytes = _mm_cvtsi128_si32(_mm_packus_epi16(as_shorts(values), _mm_setzero_si128()));
    memcpy(to, &bytes, sizeof bytes);
}

INLINE void store_shorts(void *to, Ints values) { _mm_storel_epi64(to, as_shorts(values)); }

INLINE void store_float16(void *to, Floats values) {
    for (int lane = 0; lane < LANES; lane++) store(FLOAT16, (unsigned char *)to + 2 * lane, values[lane]);
}

INLINE Floats clamp(Floats values, float most) {
    return _mm_min_ps(_mm_max_ps(values, _mm_setzero_ps()), _mm_set1_ps(most));
}

INLINE void stream_line(void *to, const void *from) {
    for (int part = 0; part < 4; part++)
        _mm_stream_si128((__m128i *)to + part, _mm_loadu_si128((const __m128i *)from + part));
}

INLINE void finish_streaming(void) { _mm_sfence(); }

#include "rows.h"
#endif
