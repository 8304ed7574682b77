#include "kernels.h"

bool convert_each_pixel(const Job *job, bool streaming) {
    (void)streaming;
    for (int y = 0; y < job->plan.frame_size[DOWN]; y++)
        for (int x = 0; x < job->plan.frame_size[ACROSS]; x++) convert_pixel(job, y, x);
    return true;
}

int list_kernels(Kernel kernels[MAX_KERNELS]) {
    int count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) kernels[count++] = (Kernel){"avx512", convert_avx512};
    /* Every CPU that has AVX2 has F16C too. */
    if (__builtin_cpu_supports("avx2")) kernels[count++] = (Kernel){"avx2", convert_avx2};
    kernels[count++] = (Kernel){"sse2", convert_128};
#elif defined(__aarch64__)
    kernels[count++] = (Kernel){"neon", convert_128};
#endif
    kernels[count++] = (Kernel){"scalar", convert_each_pixel};
    return count;
}
