// Small pieces that several kernels use.

typedef unsigned char u8;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

enum Filter { NEAREST, BILINEAR, BICUBIC };

// The bilinear or bicubic filter at a distance from its centre.
INLINE float filter_weight(int filter, float d) {
  const float tent = d < 1 ? 1 - d : 0;
  const float cubic = d < 1 ? (1.5f * d - 2.5f) * d * d + 1
                            : d < 2 ? ((2.5f - 0.5f * d) * d - 4) * d + 2 : 0;
  return filter == BICUBIC ? cubic : tent;
}

INLINE int clamp(int value, int low, int high) { return min(max(value, low), high); }

// Mirrors an index into [0, size) without repeating the edge.
INLINE int reflect(int index, int size) {
  int folded = index < 0 ? -index : index;
  if (folded > 2 * size - 2) folded %= max(2 * size - 2, 1);
  return folded < size ? folded : 2 * size - 2 - folded;
}

INLINE u32 scramble(u32 bits) {
  bits = (bits ^ bits >> 16) * 0x7FEB352Du;
  bits = (bits ^ bits >> 15) * 0x846CA68Bu;
  return bits ^ bits >> 16;
}

// Counter-based randomness: the same bits whichever thread or device asks.
INLINE u32 random_bits(u64 key, u32 counter) {
  return scramble(scramble(counter + u32(key)) ^ u32(key >> 32));
}

// Strictly between 0 and 1.
INLINE float unit_interval(u32 bits) { return (int(bits >> 9) + 0.5f) * (1.0f / 8388608); }

// These two have no branch or library call, so loops over them vectorise and all devices agree.
INLINE float series_log(float value) {
  const int exponent = int(__float_as_uint(value) - 0x3F3504F3u) >> 23;
  const float mantissa = __uint_as_float(__float_as_uint(value) - (u32(exponent) << 23));
  const float z = (mantissa - 1) / (mantissa + 1), z2 = z * z;
  return exponent * 0.69314718f + z * (2 + z2 * (2.f / 3 + z2 * (2.f / 5 + z2 * (2.f / 7))));
}

// For x in [-pi/2, pi/2].
INLINE float series_sine(float x) {
  const float x2 = x * x;
  return x * (1 + x2 * (-1.f / 6 + x2 * (1.f / 120 + x2 * (-1.f / 5040 + x2 * (1.f / 362880)))));
}

// PORTABLE gives the same bits on every device. FAST uses a GPU's approximate instructions.
enum class Math { PORTABLE, FAST };

// A standard normal value, by Box and Muller's method.
template <Math MATH>
INLINE float gaussian(u64 key, u32 counter) {
  const u32 bits = random_bits(key, counter);
  const float uniform = unit_interval(bits);
  const float angle = 3.14159265f * (unit_interval(scramble(bits + 0x9E3779B9u)) - 0.5f);
#ifdef __CUDA_ARCH__
  if (MATH == Math::FAST) {
    const float square = fabsf(2 * __logf(uniform));
    return square * rsqrtf(square + 1e-30f) * __sinf(angle);
  }
#endif
  return sqrtf(fabsf(2 * series_log(uniform))) * series_sine(angle);
}

struct alignas(16) Chunk { u32 words[4]; };

// Copies with the whole block, 16 bytes at a time where the addresses allow.
INLINE void copy_bytes(const u8* __restrict__ source, u8* __restrict__ result, i64 bytes) {
  const bool aligned = (u64(source) - u64(result)) % sizeof(Chunk) == 0;
  const i64 head = -u64(result) % sizeof(Chunk);
  const i64 chunks = aligned && bytes > head ? (bytes - head) / sizeof(Chunk) : 0;
  const i64 tail = chunks ? head + chunks * sizeof(Chunk) : 0;
  for (i64 i = thread_index(); chunks && i < head; i += BLOCK) result[i] = source[i];
  for (i64 i = thread_index(); i < chunks; i += BLOCK)
    reinterpret_cast<Chunk*>(result + head)[i] = reinterpret_cast<const Chunk*>(source + head)[i];
  for (i64 i = tail + thread_index(); i < bytes; i += BLOCK) result[i] = source[i];
}

struct Range { int first, last; };

// Visits a rectangle with the whole block: neighbouring threads take neighbouring columns.
template <class Visit>
INLINE void for_each(Range rows, int columns, Visit visit) {
  for (int y = rows.first + thread_index() / LANES; y < rows.last; y += BLOCK / LANES)
    for (int x = thread_index() % LANES; x < columns; x += LANES) visit(y, x);
}

// A launch gives each image the same number of blocks, and each takes a band of rows. A band has
// at least `pixels`, so a small image among large ones leaves its last blocks nothing to do.
INLINE int rows_per_band(int height, int width, int bands, int pixels) {
  return max((height + bands - 1) / bands, (pixels + width - 1) / max(width, 1));
}

INLINE Range band_at(int place, int rows, int height) {
  const i64 top = i64(place) * rows;
  return top < height ? Range{int(top), min(int(top) + rows, height)} : Range{height, height};
}

// A table's row that a loop reads. A CPU copies it, or it would reload the fields after each byte
// that it stores. A GPU leaves it in its cache, as a copy would take too many registers.
#ifdef VECTOR_EXTENSIONS
template <class T> using TableRow = const T;
#else
template <class T> using TableRow = const T&;
#endif

// N floats with element-wise arithmetic. A CPU holds them in one vector, so N is a power of two.
#ifdef VECTOR_EXTENSIONS
template <class T, int N>
struct VectorOf { typedef T Type __attribute__((vector_size(N * sizeof(T)))); };
template <int N> using Floats = typename VectorOf<float, N>::Type;
#else
template <int N>
struct Floats {
  float values[N];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
  __device__ Floats operator+(Floats other) const {
    UNROLL for (int i = 0; i < N; ++i) other[i] += values[i];
    return other;
  }
  __device__ Floats operator-(Floats other) const {
    UNROLL for (int i = 0; i < N; ++i) other[i] = values[i] - other[i];
    return other;
  }
  __device__ Floats operator*(float factor) const {
    Floats result;
    UNROLL for (int i = 0; i < N; ++i) result[i] = values[i] * factor;
    return result;
  }
};
#endif

template <int N>
INLINE Floats<N> floats_at(const float* address) {
  Floats<N> result;
  UNROLL for (int i = 0; i < N; ++i) result[i] = address[i];
  return result;
}

template <int N>
INLINE Floats<N> floats_at(const u8* address) {
#ifdef VECTOR_EXTENSIONS
  typename VectorOf<int, N>::Type ints;  // by way of ints, this is two instructions
  for (int i = 0; i < N; ++i) ints[i] = address[i];
  return __builtin_convertvector(ints, Floats<N>);
#else
  Floats<N> result;
  UNROLL for (int i = 0; i < N; ++i) result[i] = byte_to_float(address[i]);
  return result;
#endif
}

// The first COUNT values, clipped to 0..255.
template <int COUNT, int N>
INLINE void store_truncated(Floats<N> values, u8* address) {
#ifdef VECTOR_EXTENSIONS
  typedef typename VectorOf<int, N>::Type Ints;
  Ints whole = __builtin_convertvector(values, Ints);
  whole = (whole & (whole > 0)) | (whole > 255);
  for (int i = 0; i < COUNT; ++i) address[i] = whole[i];
#else
  UNROLL for (int i = 0; i < COUNT; ++i) address[i] = clamp(int(values[i]), 0, 255);
#endif
}

// A pixel as Floats. On a CPU the fourth value is the next pixel's, and is ignored.
template <int C> constexpr int PIXEL_SPAN = SIMD && C == 3 ? 4 : C;
