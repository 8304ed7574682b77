/* NVIDIA's driver_types.h includes a file of this name, which torch's wheels don't bring. */
#define __device_builtin__
#define __host__
#define __device__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI
#define CUDART_CB
