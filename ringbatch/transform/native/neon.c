#include "kernels.h"
#ifdef __aarch64__
#include <arm_neon.h>

#define LANES 4
#define TARGET
#define CONVERT convert_128
#include "vectors.h"

INLINE Ints load_bytes(const void *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(bytes)))));
}

INLINE Ints load_shorts(const void *from) { return (Ints)vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))); }
INLINE Floats load_groups(const float *line, const int *at) { return (Floats)vld1q_f32(line + at[0]); }

INLINE void store_bytes(void *to, Ints values) {
    uint16x4_t shorts = vmovn_u32((uint32x4_t)values);
    uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(shorts, shorts))), 0);
    memcpy(to, &bytes, sizeof bytes);
}

INLINE void store_shorts(void *to, Ints values) { vst1_u8(to, vreinterpret_u8_u16(vmovn_u32((uint32x4_t)values))); }

INLINE void store_float16(void *to, Floats values) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)values)));
}

INLINE Floats clamp(Floats values, float most) {
    return (Floats)vminq_f32((float32x4_t)((values > 0) & (Ints)values), vdupq_n_f32(most));
}

/* ARM cores notice by themselves that whole lines are written, and then don't read them first. */
INLINE void stream_line(void *to, const void *from) { memcpy(to, from, 64); }
INLINE void finish_streaming(void) {}

#include "rows.h"
#endif
