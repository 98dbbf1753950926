// Views of an image, ways to walk them, and the arithmetic that several ops share.

struct View {
  u8* pixels;
  int pitch, height, width;

  __device__ u8* at(int y, int x) const { return pixels + i64(y) * pitch + x * CHANNELS; }
  __device__ View band(Range rows) const {
    return {at(rows.first, 0), pitch, rows.last - rows.first, width};
  }
  __device__ View from_column(int x) const { return {at(0, x), pitch, height, width - x}; }
};

// Floats order as their bits do, if one is not negative. A compiler makes these one instruction,
// and a comparison of floats a branch or a mask.
INLINE float at_most(float value, float limit) {
  return __uint_as_float(min(int(__float_as_uint(value)), int(__float_as_uint(limit))));
}

INLINE float at_least_0(float value) { return __uint_as_float(max(int(__float_as_uint(value)), 0)); }

INLINE u8 blend(float base, float value, float factor) {
  const float mixed = base + factor * (value - base) + 0.5f;
  return int(at_most(at_least_0(mixed), 255));
}

constexpr int LUMA_RED = 19595, LUMA_GREEN = 38470, LUMA_BLUE = 7471;  // of 65,536

INLINE int luma(const u8* pixel) {
  if (CHANNELS == 1) return pixel[0];
  return (LUMA_RED * pixel[0] + LUMA_GREEN * pixel[1] + LUMA_BLUE * pixel[2] + 32768) >> 16;
}

INLINE u8 source_value(const Chain& chain, bool planar, i64 pixel, int c) {
  return chain.source[planar ? c * i64(chain.size[0]) * chain.size[1] + pixel : pixel * CHANNELS + c];
}

INLINE void copy_view(View from, View to) {
  const int row = to.width * CHANNELS;
  if (from.pitch == row && to.pitch == row) {
    copy_bytes(from.pixels, to.pixels, i64(to.height) * row);
  } else {
    for_each({0, to.height}, row, [=](int y, int i) { to.at(y, 0)[i] = from.at(y, 0)[i]; });
  }
}

// Shows each pixel to `visit`, and if it WRITES, stores what that leaves. A GPU thread loads
// several pixels before it uses one, or it would wait out the memory's latency for each.
template <bool WRITES, class Visit>
INLINE void each_pixel(View image, Visit visit) {
  constexpr int AT_ONCE = SIMD ? 1 : 4;
  for (int y = thread_index() / LANES; y < image.height; y += BLOCK / LANES) {
    u8* row = image.at(y, 0);
    for (int first = thread_index() % LANES; first < image.width; first += AT_ONCE * LANES) {
      u8 pixels[AT_ONCE][CHANNELS];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const int x = first + i * LANES;
        UNROLL for (int c = 0; c < CHANNELS; ++c)
          pixels[i][c] = i == 0 || x < image.width ? row[x * CHANNELS + c] : 0;
      }
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const int x = first + i * LANES;
        if (i > 0 && x >= image.width) break;
        visit(pixels[i], y, x);
        UNROLL for (int c = 0; c < CHANNELS; ++c) if (WRITES) row[x * CHANNELS + c] = pixels[i][c];
      }
    }
  }
}
