// Pads, crops, resizes and flips decoded images of any size. Built for one CHANNELS.
// Resizing uses Pillow's antialiased filters, down the columns first and then along the row.
// A block writes a band of one result's rows.

struct Window {
  int box[4];       // top, left, bottom, right in the source; may overhang it
  float origin[2];  // the result's top-left corner (y, x), from the box's corner
  float scale[2];   // source pixels for each result pixel
  int filter;
  int flip;
  int reflects;     // overhang mirrors the source, or else shows the fill
  u8 fill[3];
};

struct Gather {
  Window window;
  const u8* source;
  u8* result;
  int source_size[2];
  int content_size[2];  // the window's share of the result, from its top-left; the rest is black
  int result_size[2];
  int result_pitch;     // pixels from row to row: more than the width in a part of an image
};

struct GatherArguments {
  const Gather* jobs;
  int bands;  // blocks for each result
  int band_pixels;
};

constexpr int LINE = 3072;      // floats of one filtered source row in shared memory
constexpr int WEIGHTS = 3072;
constexpr int TILE = 512;       // result columns at a time, at most
constexpr int MAX_TAPS = 500;  // wider filters skip source pixels evenly
constexpr int SPAN = PIXEL_SPAN<CHANNELS>;

#ifdef AVX2
#include "gather_avx2.h"
#endif
#ifdef AVX512
#include "gather_avx512.h"
constexpr int OVERREAD = 32;
#else
constexpr int OVERREAD = 0;
#endif

// One direction of a window, in units of `step` source pixels.
struct Axis {
  int start, size, step, filter, taps;
  float origin, scale, stretch, support;
};

INLINE Axis axis_of(const Window& window, int dimension) {
  Axis axis;
  const float radius = window.filter == BICUBIC ? 2 : 1;
  axis.filter = window.filter;
  axis.step = int(2 * radius * window.scale[dimension] / MAX_TAPS) + 1;
  axis.start = window.box[dimension];
  axis.size = (window.box[dimension + 2] - axis.start + axis.step - 1) / axis.step;
  axis.origin = window.origin[dimension] / axis.step;
  axis.scale = window.scale[dimension] / axis.step;
  axis.stretch = axis.scale > 1 ? axis.scale : 1;
  axis.support = radius * axis.stretch;
  axis.taps = int(ceilf(2 * axis.support));
  return axis;
}

INLINE float center_of(const Axis& axis, int index) {
  return axis.origin + (index + 0.5f) * axis.scale;
}

INLINE int first_tap(const Axis& axis, int index) {
  return clamp(int(floorf(center_of(axis, index) - axis.support + 0.5f)), 0, axis.size - 1);
}

// Not yet normalised; zero past the box's edge.
INLINE float tap_weight(const Axis& axis, int index, int position) {
  const float d = fabsf(position + 0.5f - center_of(axis, index)) / axis.stretch;
  return position >= axis.size ? 0 : filter_weight(axis.filter, d);
}

// The source's row or column for a place in the box, or -1 where the fill shows.
INLINE int locate(const Gather& job, int dimension, int position) {
  const int size = job.source_size[dimension];
  if (u32(position) < u32(size)) return position;
  return job.window.reflects ? reflect(position, size) : -1;
}

INLINE u8 value_at(const Gather& job, int y, int x, int c) {
  const u8* fill = job.window.fill;  // indexed by constants, or the job would leave registers
  if ((y | x) < 0) return c == 0 ? fill[0] : c == 1 ? fill[1] : fill[2];
  return job.source[(i64(y) * job.source_size[1] + x) * CHANNELS + c];
}

INLINE u8* result_at(const Gather& job, int y, int x) {
  return job.result + (i64(y) * job.result_pitch + x) * CHANNELS;
}

INLINE int nearest(const Gather& job, int dimension, int index) {
  const Window& window = job.window;
  const int offset = int(window.origin[dimension] + (index + 0.5f) * window.scale[dimension]);
  return locate(job, dimension, min(window.box[dimension] + offset, window.box[dimension + 2] - 1));
}

INLINE void pick_nearest(const Gather& job, int top, int bottom, int* columns) {
  const int width = job.content_size[1];
  for (int left = 0; left < width; left += TILE) {
    const int count = min(TILE, width - left);
    __syncthreads();
    for (int x = thread_index(); x < count; x += BLOCK)
      columns[x] = nearest(job, 1, job.window.flip ? width - 1 - left - x : left + x);
    __syncthreads();
    for (int y = top + thread_index() / LANES; y < bottom; y += BLOCK / LANES) {
      const int row = nearest(job, 0, y);
      u8* result = result_at(job, y, left);
      for (int x = thread_index() % LANES; x < count; x += LANES)
        UNROLL for (int c = 0; c < CHANNELS; ++c)
          result[x * CHANNELS + c] = value_at(job, row, columns[x], c);
    }
  }
}

struct Tile {
  float line[LINE + SPAN + OVERREAD];
  float weights[WEIGHTS];  // tap-major, so that neighbouring threads read neighbouring words
  float sums[SIMD ? TILE * CHANNELS + SPAN : 1];
  int firsts[TILE];
  float row_weights[MAX_TAPS + 1];  // of the source rows under the next result row
  Axis down, across;
#ifdef AVX512
  Groups groups;
#endif
};

INLINE void weigh_rows(const Axis& down, int y, Tile& tile) {
  const int top = first_tap(down, y);
  for (int tap = thread_index(); tap < down.taps; tap += BLOCK)
    tile.row_weights[tap] = tap_weight(down, y, top + tap);
}

// Filters source columns [first, first + count) down to result row y. Each thread owns the same
// entries of `line` for every tap, so no barrier is needed between taps. A GPU thread owns
// only a few, and unrolling the loops over them would spill its registers.
INLINE void filter_columns(const Gather& job, const Axis& down, const Axis& across, int y,
                           int first, int count, const float* __restrict__ row_weights,
                           float* __restrict__ line) {
  const int top = first_tap(down, y), left = across.start + first * across.step;
  const int values = count * CHANNELS;
  // Values in [low, high) lie side by side in the source.
  const int low = across.step == 1 ? clamp(-left, 0, count) * CHANNELS : 0;
  const int high = across.step == 1 ? clamp(job.source_size[1] - left, 0, count) * CHANNELS : 0;
  const auto owned_from = [](int index) { return index + u32(thread_index() - index) % BLOCK; };
  float total = 0;
  for (int tap = 0; tap < down.taps; ++tap) total += row_weights[tap];
  const int first_row = down.start + top;
  const int last_row = down.start + min(top + down.taps, down.size) - 1;
  if (high - low == values && down.step == 1 && first_row >= 0 && last_row < job.source_size[0]) {
    // The usual case, with no overhang.
#if defined(AVX2) && !defined(AVX512)
    if (values >= ROW_RUN) {
      float weights[MAX_TAPS + 1];
      int taps = last_row + 1 - first_row;
      for (int tap = 0; tap < taps; ++tap) weights[tap] = row_weights[tap] / total;
      taps -= taps > 1 && weights[taps - 1] == 0;
      const i64 pitch = i64(job.source_size[1]) * CHANNELS;
      const u8* corner = job.source + first_row * pitch + left * CHANNELS;
      return sum_rows(corner, pitch, weights, taps, values, line);
    }
#endif
    // Four rows' loads are in flight together.
    for (int tap = 0; tap < down.taps; tap += 4) {
      const u8* rows[4];
      float weights[4];
      UNROLL for (int k = 0; k < 4; ++k) {
        const i64 row = min(first_row + tap + k, last_row);
        rows[k] = job.source + (row * job.source_size[1] + left) * CHANNELS;
        weights[k] = tap + k < down.taps ? row_weights[tap + k] / total : 0;
      }
#ifdef AVX512
      if (down.taps - tap <= 2) add_rows<2>(rows, weights, !tap, values, line);
      else if (down.taps - tap == 3) add_rows<3>(rows, weights, !tap, values, line);
      else add_rows<4>(rows, weights, !tap, values, line);
      continue;
#endif
      NO_UNROLL for (int i = thread_index(); i < values; i += BLOCK) {
        float sum = tap ? line[i] : 0;
        UNROLL for (int k = 0; k < 4; ++k)
          sum = multiply_add(byte_to_float(rows[k][i]), weights[k], sum);
        line[i] = sum;
      }
    }
    return;
  }
  for (int i = thread_index(); i < values; i += BLOCK) line[i] = 0;
  for (int tap = 0; tap < down.taps; ++tap) {
    const float weight = row_weights[tap] / total;
    if (weight == 0) continue;
    const int row = locate(job, 0, down.start + (top + tap) * down.step);
    const auto add_one_by_one = [&](int from, int to) {
      NO_UNROLL for (int i = owned_from(from); i < to; i += BLOCK) {
        const int column = locate(job, 1, left + i / CHANNELS * across.step);
        line[i] = multiply_add(value_at(job, row, column, i % CHANNELS), weight, line[i]);
      }
    };
    if (row < 0 || high <= low) {
      add_one_by_one(0, values);
      continue;
    }
    const u8* __restrict__ source = job.source + (i64(row) * job.source_size[1] + left) * CHANNELS;
    add_one_by_one(0, low);
    NO_UNROLL for (int i = owned_from(low); i < high; i += BLOCK)
      line[i] = multiply_add(byte_to_float(source[i]), weight, line[i]);
    add_one_by_one(high, values);
  }
}

// TAPS is the tap count where that is small and common, so that the loop unrolls, or else 0.
template <int TAPS>
INLINE void filter_row(Tile& tile, int count, int taps, u8* __restrict__ result) {
#ifdef AVX512
  if (tile.groups.reach + (taps - 1) * CHANNELS <= 32)
    return filter_groups<TAPS, true>(tile.groups, tile.line, count, taps, result);
  if (tile.groups.reach <= 32)
    return filter_groups<TAPS, false>(tile.groups, tile.line, count, taps, result);
#endif
#ifdef AVX2
  if (CHANNELS == 3 && count >= 8)
    return filter_pairs<TAPS>(tile.line, tile.firsts, tile.weights, count, taps, result);
#endif
  const auto to_byte = [](float value) { return u8(clamp(int(value + 0.5f), 0, 255)); };
  for (int x = thread_index(); x < count; x += BLOCK) {
    const float* pixels = tile.line + tile.firsts[x];
    Floats<SPAN> sum{};
    for (int tap = 0; tap < (TAPS ? TAPS : taps); ++tap)
      sum = sum + floats_at<SPAN>(pixels + tap * CHANNELS) * tile.weights[tap * count + x];
    if (SIMD) {
      for (int c = 0; c < SPAN; ++c) tile.sums[x * CHANNELS + c] = sum[c];
    } else {
      UNROLL for (int c = 0; c < CHANNELS; ++c) result[x * CHANNELS + c] = to_byte(sum[c]);
    }
  }
  if (SIMD)
    for (int i = 0; i < count * CHANNELS; ++i) result[i] = to_byte(tile.sums[i]);
}

// The result's rows or columns whose taps may meet the source. The others show only the fill.
INLINE Range sees_source(const Gather& job, const Axis& axis, int dimension) {
  const int count = job.content_size[dimension];
  if (job.window.reflects) return {0, count};
  const auto index_at = [&](int position, float margin) {
    const float in_box = float(position - axis.start) / axis.step;
    const float index = (in_box + margin - axis.origin) / axis.scale;
    return index < 0 ? 0 : index > count ? count : int(index + 0.5f);
  };
  const int first = index_at(0, -axis.support);
  const int last = index_at(job.source_size[dimension], axis.support);
  return dimension == 1 && job.window.flip ? Range{count - last, count - first} : Range{first, last};
}

INLINE void show_fill(const Gather& job, Range rows, Range columns) {
  const u8 fill[3] = {job.window.fill[0], job.window.fill[1], job.window.fill[2]};
  for (int y = rows.first + thread_index() / LANES; y < rows.last; y += BLOCK / LANES) {
    u8* result = result_at(job, y, 0);
    for (int x = columns.first + thread_index() % LANES; x < columns.last; x += LANES)
      UNROLL for (int c = 0; c < CHANNELS; ++c) result[x * CHANNELS + c] = fill[c];
  }
}

INLINE void resize(const Gather& job, int top, int bottom, Tile& tile) {
  if (top >= bottom) return;
  if (thread_index() == 0) tile.down = axis_of(job.window, 0), tile.across = axis_of(job.window, 1);
  __syncthreads();
  TableRow<Axis> down = tile.down, across = tile.across;
  const int width = job.content_size[1], taps = across.taps;
  const int fit = int((LINE / CHANNELS - taps - 2) / across.stretch);
  const int most = clamp(min(fit, WEIGHTS / taps), 1, TILE);
  const Range seen = sees_source(job, down, 0), columns = sees_source(job, across, 1);
  const Range rows{clamp(seen.first, top, bottom), clamp(seen.last, top, bottom)};
  show_fill(job, {top, rows.first}, {0, width});
  show_fill(job, rows, {0, columns.first});
  show_fill(job, rows, {columns.last, width});
  show_fill(job, {rows.last, bottom}, {0, width});
  if (rows.first == rows.last) return;
  for (int left = columns.first; left < columns.last; left += most) {
    const int count = min(most, columns.last - left);
    const int lowest = job.window.flip ? width - left - count : left;
    const int first = first_tap(across, lowest);
    const int reach = first_tap(across, lowest + count - 1) + taps - first;
    const int inside = min(reach, across.size - first);
    for (int x = thread_index(); x < count; x += BLOCK) {
      const int index = job.window.flip ? lowest + count - 1 - x : lowest + x;
      const int start = first_tap(across, index);
      float total = 0;
      for (int tap = 0; tap < taps; ++tap)
        total += tile.weights[tap * count + x] = tap_weight(across, index, start + tap);
      for (int tap = 0; tap < taps; ++tap) tile.weights[tap * count + x] /= total;
      tile.firsts[x] = (start - first) * CHANNELS;
    }
#ifdef AVX512
    tile.groups.find(tile.firsts, tile.weights, count, taps);
#endif
    // Taps past the box have no weight, but must not meet a NaN.
    for (int i = inside * CHANNELS + thread_index(); i < reach * CHANNELS + SPAN; i += BLOCK)
      tile.line[i] = 0;
    weigh_rows(down, rows.first, tile);
    __syncthreads();
    for (int y = rows.first; y < rows.last; ++y) {
      filter_columns(job, down, across, y, first, inside, tile.row_weights, tile.line);
      __syncthreads();
      weigh_rows(down, y + 1, tile);
      u8* result = result_at(job, y, left);
      if (taps == 2) filter_row<2>(tile, count, taps, result);
      else if (taps == 3) filter_row<3>(tile, count, taps, result);
      else if (taps == 4) filter_row<4>(tile, count, taps, result);
      else filter_row<0>(tile, count, taps, result);
      __syncthreads();
    }
  }
}

KERNEL gather(const GatherArguments a) {
  __shared__ Tile tile;
  __shared__ Gather shared_job;
  if (thread_index() == 0) shared_job = a.jobs[blockIdx.x / a.bands];
  __syncthreads();
  TableRow<Gather> job = shared_job;
  const Window& window = job.window;
  const int rows = rows_per_band(job.result_size[0], job.result_size[1], a.bands, a.band_pixels);
  const Range band = band_at(blockIdx.x % a.bands, rows, job.result_size[0]);
  const int top = band.first, bottom = band.last;
  if (top == bottom) return;
  const int height = job.content_size[0], width = job.content_size[1];

  if (bottom > height || width < job.result_size[1]) {
    for_each(band, job.result_size[1] * CHANNELS, [&](int y, int i) {
      if (y >= height || i >= width * CHANNELS) result_at(job, y, 0)[i] = 0;
    });
  }
  const bool unscaled = window.scale[0] == 1 && window.scale[1] == 1 &&
                        window.origin[0] == int(window.origin[0]) &&
                        window.origin[1] == int(window.origin[1]);
  if (unscaled || window.filter == NEAREST) {
    pick_nearest(job, top, min(bottom, height), tile.firsts);
  } else {
    resize(job, top, min(bottom, height), tile);
  }
}
