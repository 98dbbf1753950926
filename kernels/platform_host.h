// Lets a C++ compiler build the kernels. A block has one thread, so a barrier does nothing and
// shared memory is the stack. host_launch.h spreads the blocks over the cores.

#include <math.h>
#include <pthread.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
// A hot loop in a function of its own gets all of a CPU's few registers.
#define OWN_FUNCTION static __attribute__((noinline, flatten))
#define UNROLL
#define NO_UNROLL
#define __device__

struct Index { int x; };
static thread_local Index blockIdx;

#ifndef EMULATED_BLOCKS
#define KERNEL static __attribute__((flatten)) void  // lambdas too
#define __shared__
#define VECTOR_EXTENSIONS
#if defined(__AVX2__) && defined(__FMA__)
#define AVX2
#endif
#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define AVX512
#endif
constexpr int LANES = 1;
constexpr bool SIMD = true;
INLINE int thread_index() { return 0; }
INLINE void __syncthreads() {}
template <class T> INLINE void atomicAdd(T* total, T value) { *total += value; }
#endif

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }

INLINE float __uint_as_float(unsigned bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

INLINE unsigned __float_as_uint(float value) {
  unsigned bits;
  memcpy(&bits, &value, 4);
  return bits;
}

INLINE float byte_to_float(unsigned char value) { return value; }

// The rest is written without branches or library calls, so that loops over it vectorise.

INLINE float half_to_float(unsigned short bits) {
  const unsigned shifted = (bits & 0x7FFFu) << 13;
  const unsigned finite = __float_as_uint(__uint_as_float(shifted) * 0x1p112f);
  const unsigned magnitude = shifted >= 0x0F800000u ? shifted | 0x7F800000u : finite;
  return __uint_as_float(magnitude | (bits & 0x8000u) << 16);
}

INLINE unsigned short float_to_half(float value) {
  const unsigned bits = __float_as_uint(value);
  const int magnitude = bits & 0x7FFFFFFF;
  const int rounded = (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const int subnormal = __float_as_uint(__uint_as_float(magnitude) + 0.5f) - 0x3F000000u;
  const int finite = magnitude < 0x38800000 ? subnormal : min(rounded, 0x7C00);
  return (magnitude > 0x7F800000 ? 0x7E00 : finite) | (bits >> 16 & 0x8000u);
}

INLINE float multiply_add(float a, float b, float c) {
#ifdef FP_FAST_FMAF
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// Writes whole cache lines without reading them first, which halves the traffic to memory.
// Says whether it could. A thread must then call finish_writes() before it ends.
template <int BYTES>
INLINE bool write_past_cache(const void* values, void* address) {
#ifdef __SSE2__
  if (BYTES % 64 == 0 && (unsigned long)address % 64 == 0) {
    for (int i = 0; i < BYTES / 16; ++i)
      _mm_stream_si128((__m128i*)address + i, _mm_loadu_si128((const __m128i*)values + i));
    return true;
  }
#endif
  return false;
}

INLINE void finish_writes() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}
