// For tests: runs a block as real threads with real barriers and a GPU's code paths, so that a
// missing barrier or a wrong stride shows on a machine with no GPU. Goes before platform_host.h.

#include <pthread.h>

#define EMULATED_BLOCKS
#define __shared__ static

constexpr int LANES = 4;
constexpr bool SIMD = false;
static thread_local struct { int x; } threadIdx;
static pthread_barrier_t barrier;

static void __syncthreads() { pthread_barrier_wait(&barrier); }
template <class T> static void atomicAdd(T* total, T value) {
  __atomic_fetch_add(total, value, __ATOMIC_RELAXED);
}
