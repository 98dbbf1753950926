// Ops that read a pixel's neighbours. Each writes some `rows` of the image, from a whole copy of it.

constexpr int MAX_BLUR_RADIUS = 127;

// The outermost pixels stay as they are.
OWN_FUNCTION void sharpen(View from, View to, Range rows, float factor) {
  const Range inner{max(rows.first, 1), min(rows.last, from.height - 1)};
  for_each(inner, (from.width - 2) * CHANNELS, [=](int y, int i) {
    const u8* center = from.at(y, 1) + i;
    int sum = 4 * *center;
    UNROLL for (int dy = -1; dy <= 1; ++dy)
      UNROLL for (int dx = -1; dx <= 1; ++dx) sum += center[dy * from.pitch + dx * CHANNELS];
    to.at(y, 1)[i] = blend((2 * sum + 13) / 26, *center, factor);
  });
}

// Written in differences, so that a flat area stays exactly flat before it is truncated.
// ROLLED takes the taps in a loop: a GPU thread has too few registers for all 48 bicubic values.
template <int TAPS, bool ROLLED = false, class Value, class Fraction>
INLINE auto interpolate(Value at, Fraction t) {
  if constexpr (TAPS == 2) {
    const auto first = at(0);
    return first + (at(1) - first) * t;
  } else {
    const auto second = at(1);
    const Fraction rest = 1 - t;
    const auto term = [&](int tap) {
      const Fraction weight = tap == 0 ? -t * rest * rest : tap == 2 ? t * (1 + t * rest) : -t * t * rest;
      return (at(tap) - second) * weight;
    };
    if constexpr (!ROLLED) {
      return second + term(0) + term(2) + term(3);
    } else {
      auto sum = second;
      NO_UNROLL for (int tap = 0; tap < TAPS; tap += tap == 0 ? 2 : 1) sum = sum + term(tap);
      return sum;
    }
  }
}

// Where a warp's taps start along one axis, and how far the place lies between the middle two.
// Places have 32 fractional bits, and pixel centres lie at the halves.
constexpr u64 HALF = 1u << 31;
template <int TAPS>
INLINE int first_tap(u64 place) { return ((place - HALF) >> 32) - (TAPS / 2 - 1); }
INLINE float fraction_of(u64 place) { return int(u32(place - HALF) >> 8) * 0x1p-24f; }

template <int TAPS>
INLINE bool is_interior(View from, u64 u, u64 v) {
  return u32(first_tap<TAPS>(u)) < max(from.width - TAPS + 1, 0) &&
         u32(first_tap<TAPS>(v)) < max(from.height - TAPS + 1, 0);
}

#ifdef AVX2
#include "ops_spatial_avx2.h"
#endif

// Writes what the source shows at the place (u, v).
template <int TAPS>
INLINE void warp_pixel(const Op& op, View from, u64 u, u64 v, u8* pixel) {
  constexpr int SPAN = PIXEL_SPAN<CHANNELS>;
  if (u >> 32 >= u64(from.width) || v >> 32 >= u64(from.height)) {
    UNROLL for (int c = 0; c < CHANNELS; ++c) pixel[c] = op.fill[c];
  } else if constexpr (TAPS == 1) {
    UNROLL for (int c = 0; c < CHANNELS; ++c) pixel[c] = from.at(v >> 32, u >> 32)[c];
  } else {
    const int left = first_tap<TAPS>(u), top = first_tap<TAPS>(v);
    const float dx = fraction_of(u), dy = fraction_of(v);
    const bool interior = is_interior<TAPS>(from, u, v);
    Floats<SPAN> color;
    if (SIMD && interior) {
      // A row's taps lie side by side, so one vector takes them all down the columns.
      const auto row_at = [=](int row) { return floats_at<TAPS * SPAN>(from.at(top + row, left)); };
      const Floats<TAPS * SPAN> taps = interpolate<TAPS>(row_at, dy);
      const float* values = reinterpret_cast<const float*>(&taps);
      const auto column_at = [=](int tap) { return floats_at<SPAN>(values + tap * CHANNELS); };
      color = interpolate<TAPS>(column_at, dx);
    } else {
      // A GPU too goes down the columns first in the interior, so that all devices round alike.
      const bool down_first = !SIMD && interior;
      const auto along = [=](int line) {
        return interpolate<TAPS>([=](int tap) {
          const int row = clamp(top + (down_first ? tap : line), 0, from.height - 1);
          const int column = clamp(left + (down_first ? line : tap), 0, from.width - 1);
          return floats_at<SPAN>(from.at(row, column));
        }, down_first ? dy : dx);
      };
      color = interpolate<TAPS, !SIMD>(along, down_first ? dx : dy);
    }
    store_truncated<CHANNELS, SPAN>(color, pixel);
  }
}

// The places are unsigned, so that a wild matrix merely wraps round.
template <int TAPS>
OWN_FUNCTION void warp(TableRow<Op> op, View from, View to, Range rows) {
  const u64 du = u64(op.matrix[0]) * LANES, dv = u64(op.matrix[3]) * LANES;
  for (int y = rows.first + thread_index() / LANES; y < rows.last; y += BLOCK / LANES) {
    int x = thread_index() % LANES;
    u64 u = u64(op.matrix[0]) * x + u64(op.matrix[1]) * y + op.matrix[2];
    u64 v = u64(op.matrix[3]) * x + u64(op.matrix[4]) * y + op.matrix[5];
    for (; x < to.width; x += LANES, u += du, v += dv) {
#ifdef AVX2
      if constexpr (TAPS > 1) {
        if (is_interior<TAPS>(from, u, v)) {
          const int done = warp_interior<TAPS>(from, u, v, du, dv, to.at(y, x), to.width - x);
          x += done, u += du * done, v += dv * done;
          if (x == to.width) break;
        }
      }
#endif
      warp_pixel<TAPS>(op, from, u, v, to.at(y, x));
    }
  }
}

// One pass of a Gaussian with mirrored edges, on runs of values so that a CPU can use vectors.
template <bool VERTICAL, int RUN>
INLINE void blur_pass(View from, View to, Range rows, const float* weights, int radius) {
  constexpr int PART = SIMD ? 8 : 1;
  const int values = from.width * CHANNELS, margin = VERTICAL ? 0 : radius * CHANNELS;
  for_each(rows, (values + RUN - 1) / RUN, [=](int y, int run) {
    // The last run moves back to end with the row.
    const int length = RUN > PART ? RUN : min(RUN, values);
    const int first = min(run * RUN, values - length);
    const bool interior = first >= margin && first + length + margin <= values;
    const auto mirrored = [=](int value) {  // from -margin on
      const int x = (value + margin) / CHANNELS - radius, channel = (value + margin) % CHANNELS;
      return from.at(y, reflect(x, from.width))[channel];
    };
    // At a border, a CPU copies what the run reads once, so that each tap is still one vector.
    u8 border[SIMD && !VERTICAL ? RUN + 2 * MAX_BLUR_RADIUS * CHANNELS : 1];
    const bool copies = SIMD && !VERTICAL && !interior;
    if (copies) {
      const int start = first - margin, end = first + RUN + margin;
      const int low = max(start, 0), high = min(end, values);
      for (int i = start; i < low; ++i) border[i - start] = mirrored(i);
      memcpy(border + (low - start), from.at(y, 0) + low, high - low);
      for (int i = high; i < end; ++i) border[i - start] = mirrored(i);
    }
    const u8* centre = copies ? border + margin : from.at(y, 0) + first;
    Floats<PART> sums[RUN / PART]{};
    for (int offset = -radius; offset <= radius; ++offset) {
      const u8* tap = VERTICAL ? from.at(reflect(y + offset, from.height), 0) + first
                               : centre + offset * CHANNELS;
      const u8 single = SIMD ? 0 : interior ? *tap : mirrored(first + offset * CHANNELS);
      const float weight = weights[offset < 0 ? -offset : offset];
      UNROLL for (int i = 0; i < RUN / PART; ++i)
        sums[i] = sums[i] + floats_at<PART>(SIMD ? tap + i * PART : &single) * weight;
    }
    u8* result = to.at(y, 0) + first;
#ifdef AVX2
    if constexpr (RUN == 32) {
      for (Floats<PART>& sum : sums) sum += 0.5f;
      return store_32_values(sums, result);
    }
#endif
    for (int i = 0; i < length; ++i) result[i] = int(sums[i / PART][i % PART] + 0.5f);
  });
}

template <bool VERTICAL>
INLINE void blur(const Op& op, View from, View to, Range rows, float* weights) {
  const float sigma = op.value;
  // Taps beyond four sigmas move no value by a fiftieth of a level.
  const int radius = clamp(min(op.option, int(4 * sigma) + 1), 0, MAX_BLUR_RADIUS);
  const auto bell = [=](int offset) { return expf(-0.5f * offset * offset / (sigma * sigma)); };
  for (int i = thread_index(); i <= radius; i += BLOCK) {
    float total = 0;
    for (int offset = -radius; offset <= radius; ++offset) total += bell(offset);
    weights[i] = bell(i) / total;
  }
  __syncthreads();
  if constexpr (!SIMD) blur_pass<VERTICAL, 1>(from, to, rows, weights, radius);
  else if (from.width * CHANNELS < 32) blur_pass<VERTICAL, 8>(from, to, rows, weights, radius);
  else blur_pass<VERTICAL, 32>(from, to, rows, weights, radius);
}

// Fisher and Yates' shuffle, with a thread for each patch. It works in place, on the patches that
// start in `rows`, and so may write below them.
INLINE void shuffle_patches(const Op& op, View image, Range rows) {
  const int side = op.option;
  const u64 key = op.key;
  const auto patches_before = [=](int position) { return (position + side - 1) / side; };
  const Range patch_rows{patches_before(rows.first), patches_before(rows.last)};
  for_each(patch_rows, patches_before(image.width), [=](int row, int column) {
    const int top = row * side, left = column * side, width = min(side, image.width - left);
    for (int i = min(side, image.height - top) * width - 1; i > 0; --i) {
      const int y = top + i / width, x = left + i % width;
      const int j = u64(random_bits(key, u32(y) * image.width + x)) * (i + 1) >> 32;
      u8 *first = image.at(y, x), *second = image.at(top + j / width, left + j % width);
      UNROLL for (int c = 0; c < CHANNELS; ++c) {
        const u8 kept = first[c];
        first[c] = second[c];
        second[c] = kept;
      }
    }
  });
}
