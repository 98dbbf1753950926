// Paints convex patches of images: each a flat colour, or a source seen through an affine or a
// perspective map. Built for one CHANNELS. A block paints a band of one patch's rows.
//
// The filter lies along the source's axes, and widens as far as the map shrinks each of them. So a
// plain resize has Pillow's antialiasing, and a plain turn is ordinary interpolation.

struct Patch {
  const u8* source;  // null for a flat colour
  u8* result;
  double matrix[9];  // from the result's (x, y, 1) to the source's
  int size[2];       // the height and width that may be read, from `source` on
  int area[4];       // top, left, bottom, right: the part of the result that may be written
  int source_width;
  int result_width;
  int filter;
  u8 fill[3];
};

struct WarpArguments {
  const Patch* patches;
  const double* outlines;  // for each patch, `corners` times x and y
  int corners;
  int bands;  // blocks for each patch
};

constexpr int SPAN = PIXEL_SPAN<CHANNELS>;
constexpr int MAX_TAPS = 64;  // along each axis; wider filters skip source pixels evenly

// The pixels of a row whose centres lie in the outline.
INLINE Range span_of(const double* outline, int corners, int y, Range limits) {
  const double level = y + 0.5;
  double low = limits.last, high = limits.first;
  NO_UNROLL for (int i = 0, last = corners - 1; i < corners; last = i++) {
    const double x0 = outline[2 * last], y0 = outline[2 * last + 1];
    const double x1 = outline[2 * i], y1 = outline[2 * i + 1];
    if ((y0 <= level) == (y1 <= level)) continue;
    const double x = x0 + (x1 - x0) * ((level - y0) / (y1 - y0));
    low = x < low ? x : low;
    high = x > high ? x : high;
  }
  return {max(int(ceil(low - 0.5)), limits.first), min(int(ceil(high - 0.5)), limits.last)};
}

INLINE Floats<SPAN> pixel_at(const Patch& patch, int y, int x) {
  const u8* pixel = patch.source + (i64(y) * patch.source_width + x) * CHANNELS;
  if (SPAN == CHANNELS) return floats_at<SPAN>(pixel);
  // A decoder's buffer may end with this pixel, so its fourth value is not read.
  const u32 word = pixel[0] | pixel[1] << 8 | pixel[2] << 16;
  return floats_at<SPAN>(reinterpret_cast<const u8*>(&word));
}

INLINE float between(float value, float low, float high) {
  const float above = value > low ? value : low;  // also for a NaN
  return above < high ? above : high;
}

// The source's rows or columns under one result pixel.
struct Taps {
  int first, last, step;
  float center, shrink;
};

template <int FILTER>
INLINE Taps taps_at(float center, float stretch, int size) {
  const float support = (FILTER == BICUBIC ? 2 : 1) * stretch;
  const int first = int(between(center - support + 0.5f, 0, size - 1));
  const int last = int(between(center + support + 0.5f, first + 1, size));
  return {first, last, (last - first - 1) / MAX_TAPS + 1, center - 0.5f, 1 / stretch};
}

template <int FILTER>
INLINE float weight_of(const Taps& taps, int position) {
  return filter_weight(FILTER, fabsf(position - taps.center) * taps.shrink);
}

template <int FILTER>
INLINE Floats<SPAN> filtered(const Patch& patch, float u, float v, float wide, float tall) {
  const Taps across = taps_at<FILTER>(u, wide, patch.size[1]);
  const Taps down = taps_at<FILTER>(v, tall, patch.size[0]);
  Floats<SPAN> sum{};
  float total = 0;
  NO_UNROLL for (int y = down.first; y < down.last; y += down.step) {
    Floats<SPAN> row{};
    float row_total = 0;
    NO_UNROLL for (int x = across.first; x < across.last; x += across.step) {
      const float weight = weight_of<FILTER>(across, x);
      row = row + pixel_at(patch, y, x) * weight;
      row_total += weight;
    }
    const float weight = weight_of<FILTER>(down, y);
    sum = sum + row * weight;
    total += row_total * weight;
  }
  return sum * (1 / total);
}

// The bilinear filter where nothing shrinks.
INLINE Floats<SPAN> interpolated(const Patch& patch, float u, float v) {
  const float x = between(u - 0.5f, 0, patch.size[1] - 1);
  const float y = between(v - 0.5f, 0, patch.size[0] - 1);
  const int left = int(x), right = min(left + 1, patch.size[1] - 1);
  const int top = int(y), bottom = min(top + 1, patch.size[0] - 1);
  const auto along = [&](int row) {
    const Floats<SPAN> start = pixel_at(patch, row, left);
    return start + (pixel_at(patch, row, right) - start) * (x - left);
  };
  const Floats<SPAN> upper = along(top);
  return upper + (along(bottom) - upper) * (y - top);
}

// The matrix as floats, with its last column moved to the centre of a span's first pixel.
struct RowMap {
  float ux, uy, u, vx, vy, v, wx, wy, w;
};

INLINE RowMap row_map(const double* m, int y, int x) {
  const auto at = [&](int i) { return float(m[i] * (x + 0.5) + m[i + 1] * (y + 0.5) + m[i + 2]); };
  return {float(m[0]), float(m[1]), at(0), float(m[3]), float(m[4]), at(3),
          float(m[6]), float(m[7]), at(6)};
}

// How many source pixels a result pixel spans, and at least 1. Rounding must not blur a turn.
INLINE float stretch_of(float along_x, float along_y) {
  const float square = along_x * along_x + along_y * along_y;
  return square > 1.001f ? sqrtf(square) : 1;
}

template <int FILTER, bool PERSPECTIVE>
OWN_FUNCTION void paint_span(const Patch& shared, int y, Range span, u8* __restrict__ result) {
  TableRow<Patch> patch = shared;
  const RowMap m = row_map(patch.matrix, y, span.first);
  float wide = stretch_of(m.ux, m.uy), tall = stretch_of(m.vx, m.vy);
  NO_UNROLL for (int i = thread_index() % LANES; i < span.last - span.first; i += LANES) {
    float u = m.u + m.ux * i, v = m.v + m.vx * i;
    if (PERSPECTIVE) {
      const float near = 1 / (m.w + m.wx * i);
      u *= near, v *= near;
      wide = stretch_of((m.ux - u * m.wx) * near, (m.uy - u * m.wy) * near);
      tall = stretch_of((m.vx - v * m.wx) * near, (m.vy - v * m.wy) * near);
    }
    u = between(u, 0, patch.size[1]);
    v = between(v, 0, patch.size[0]);
    Floats<SPAN> value;
    if (FILTER == NEAREST) {
      value = pixel_at(patch, min(int(v), patch.size[0] - 1), min(int(u), patch.size[1] - 1));
    } else if (FILTER == BILINEAR && wide == 1 && tall == 1) {
      value = interpolated(patch, u, v);
    } else {
      value = filtered<FILTER>(patch, u, v, wide, tall);
    }
    Floats<SPAN> half;
    UNROLL for (int c = 0; c < SPAN; ++c) half[c] = 0.5f;
    store_truncated<CHANNELS, SPAN>(value + half, result + i * CHANNELS);
  }
}

template <int FILTER>
INLINE void paint_source(const Patch& patch, int y, Range span, u8* result) {
  if (patch.matrix[6] != 0 || patch.matrix[7] != 0) paint_span<FILTER, true>(patch, y, span, result);
  else paint_span<FILTER, false>(patch, y, span, result);
}

KERNEL warp(const WarpArguments a) {
  __shared__ Patch shared_patch;
  const int index = blockIdx.x / a.bands;
  if (thread_index() == 0) shared_patch = a.patches[index];
  __syncthreads();
  TableRow<Patch> patch = shared_patch;
  const int height = patch.area[2] - patch.area[0];
  const Range band = band_at(blockIdx.x % a.bands, (height + a.bands - 1) / a.bands, height);
  const double* outline = a.outlines + i64(index) * a.corners * 2;
  const int top = patch.area[0] + band.first, bottom = patch.area[0] + band.last;
  NO_UNROLL for (int y = top + thread_index() / LANES; y < bottom; y += BLOCK / LANES) {
    const Range span = span_of(outline, a.corners, y, {patch.area[1], patch.area[3]});
    if (span.first >= span.last) continue;
    u8* result = patch.result + (i64(y) * patch.result_width + span.first) * CHANNELS;
    if (!patch.source) {
      const u8 fill[3] = {patch.fill[0], patch.fill[1], patch.fill[2]};
      for (int x = thread_index() % LANES; x < span.last - span.first; x += LANES)
        UNROLL for (int c = 0; c < CHANNELS; ++c) result[x * CHANNELS + c] = fill[c];
    } else if (patch.filter == NEAREST) {
      paint_source<NEAREST>(patch, y, span, result);
    } else if (patch.filter == BILINEAR) {
      paint_source<BILINEAR>(patch, y, span, result);
    } else {
      paint_source<BICUBIC>(patch, y, span, result);
    }
  }
}
