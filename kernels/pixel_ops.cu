// Runs each image's own chain of uint8 ops, with the arithmetic of Pillow 13.1.
// Built for one CHANNELS.
//
// A block owns a band of an image's rows. An op that reads other rows has two halves: each band
// first shares its pixels or its statistics through a spare image, and then reads all that was
// shared. The work between two such exchanges is a stage. Each stage is a launch, so no block ever
// waits for another. A block that has its image to itself runs all stages in the first launch.

#ifdef AVX2
#include "avx2.h"
#endif
#include "ops_rows.cuh"
#include "ops_view.cuh"
#ifdef AVX2
#include "ops_color_avx2.h"
#endif
#include "ops_lookup.cuh"
#include "ops_color.cuh"
#include "ops_spatial.cuh"

// Large enough that an image's spare can hold the statistics of all its bands.
constexpr int MIN_BAND_PIXELS = 2 * sizeof(Statistics) / CHANNELS;

struct Tables : LookupTables {
  float blur_weights[MAX_BLUR_RADIUS + 1];
};

// A block's share of the work.
struct Band {
  Chain chain;
  const Op* ops;
  Range rows;
  int place, count;  // among the image's bands
};

INLINE Band band_of(const PixelOpsArguments& a) {
  const int bands = SIMD ? 1 : a.bands;
  const int index = blockIdx.x / bands, place = blockIdx.x % bands;
  const Chain chain = a.chains[index];
  const int height = chain.size[0], width = chain.size[1];
  const Op* ops = a.ops + i64(index) * a.depth;
  if (bands == 1) return {chain, ops, {0, height}, 0, 1};
  const int rows = rows_per_band(height, width, bands, max(a.band_pixels, MIN_BAND_PIXELS));
  return {chain, ops, band_at(place, rows, height), place, (height + rows - 1) / rows};
}

INLINE View whole_image(const Chain& chain, const u8* pixels) {
  return {const_cast<u8*>(pixels), chain.size[1] * CHANNELS, chain.size[0], chain.size[1]};
}

INLINE void load(const Chain chain, bool planar, Range rows) {
  const View result = whole_image(chain, chain.result);
  if (planar) {
    for_each(rows, result.width, [=](int y, int x) {
      UNROLL for (int c = 0; c < CHANNELS; ++c)
        result.at(y, x)[c] = source_value(chain, true, i64(y) * result.width + x, c);
    });
  } else if (chain.source != chain.result) {
    copy_view(whole_image(chain, chain.source).band(rows), result.band(rows));
  }
}

// An op, and the part of the image that it treats as the whole.
struct Step {
  Op op;
  View image, spare;
  Range rows;     // the band's, within `image`
  int top, left;  // where `image` lies
};

INLINE Step step_of(const Band& band, int index, u8* spare) {
  Op op = band.ops[index];
  const View whole = whole_image(band.chain, band.chain.result);
  const int top = clamp(op.box[0], 0, whole.height), bottom = clamp(op.box[2], top, whole.height);
  const int left = clamp(op.box[1], 0, whole.width), right = clamp(op.box[3], left, whole.width);
  const int height = bottom - top, width = right - left;
  if (height == 0 || width == 0) op.code = SKIP;
  const Range rows{clamp(band.rows.first - top, 0, height), clamp(band.rows.last - top, 0, height)};
  const View image{whole.at(top, left), whole.pitch, height, width};
  return {op, image, {spare, width * CHANNELS, height, width}, rows, top, left};
}

INLINE Statistics* statistics_of_bands(const Step& step) {
  return reinterpret_cast<Statistics*>(step.spare.pixels);
}

INLINE bool needs_other_rows(int code) { return needs_statistics(code) || code >= SHARPNESS; }

// The first half of an op that needs other rows.
INLINE void share(const Step& step, const Band& band, Tables& tables) {
  const int code = step.op.code;
  if (needs_statistics(code)) {
    measure(code, step.image.band(step.rows), tables.statistics);
    __syncthreads();
    if (band.count > 1) {
      Statistics& own = statistics_of_bands(step)[band.place];
      copy_bytes(bytes_of(tables.statistics), bytes_of(own), sizeof(Statistics));
    }
  } else if (code == BLUR) {
    blur<false>(step.op, step.image, step.spare, step.rows, tables.blur_weights);
  } else if (code != PATCH_SHUFFLE) {
    copy_view(step.image.band(step.rows), step.spare.band(step.rows));
  }
}

INLINE void apply(const PixelOpsArguments& a, const Step& step, const Band& band, Tables& tables) {
  const Op& op = step.op;
  const int code = op.code;
  const View &image = step.image, &spare = step.spare;
  const Range& rows = step.rows;
  if (code <= EQUALIZE) {
    if (band.count > 1 && needs_statistics(code)) {
      add_up(code, statistics_of_bands(step), band.count, tables.statistics);
      __syncthreads();
    }
    map_values(op, image.band(rows), u64(image.height) * image.width, tables);
  } else if (code <= PAINT) {
    change_colors(op, image.band(rows));
  } else if (code == NOISE) {
    add_noise(op, image, rows);
  } else if (code == PAIR) {
    const int top = step.top + rows.first;
    pair_with(a.chains[op.option], a.planar, op.value, image.band(rows), top, step.left);
  } else if (code == SHARPNESS) {
    sharpen(spare, image, rows, op.value);
  } else if (code == BLUR) {
    blur<true>(op, spare, image, rows, tables.blur_weights);
  } else if (code == PATCH_SHUFFLE) {
    shuffle_patches(op, image, rows);
  } else if (op.option == NEAREST) {
    warp<1>(op, spare, image, rows);
  } else if (op.option == BILINEAR) {
    warp<2>(op, spare, image, rows);
  } else {
    warp<4>(op, spare, image, rows);
  }
}

KERNEL pixel_ops(const PixelOpsArguments a) {
  __shared__ Tables tables;
  __shared__ Band shared_band;
  __shared__ Step shared_step;
  if (thread_index() == 0) shared_band = band_of(a);
  __syncthreads();
  TableRow<Band> band = shared_band;
  const auto alone = [&] { return SIMD || band.count == 1; };
  if (band.place >= band.count || (alone() && a.stage > 0)) return;
  if (a.stage == 0) load(band.chain, a.planar, band.rows);

  // The stages are counted as the launcher's _EXCHANGES counts them.
  for (int index = 0, stage = 0; index < a.depth && stage <= a.stage; ++index) {
    __syncthreads();
    // A fast band may share for the next stage while a slow one still reads this stage's spare.
    if (thread_index() == 0) shared_step = step_of(band, index, band.chain.spares[stage % 2]);
    __syncthreads();
    TableRow<Step> step = shared_step;
    if (step.op.code == SKIP) continue;
    if (needs_other_rows(step.op.code)) {
      if (stage == a.stage) share(step, band, tables);
      if (alone()) __syncthreads();
      else ++stage;
    }
    if (stage == a.stage && step.rows.first < step.rows.last) apply(a, step, band, tables);
    if (step.op.code == PATCH_SHUFFLE && !alone()) ++stage;  // it wrote to other bands' rows
  }
}
