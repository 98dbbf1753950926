// One pass from pixels to the training tensor: normalise, mask, mix, lay out and cast.
// A thread takes a run of RUN pixels of one row and keeps it in registers.
// Built for one In, Out, CHANNELS, IN_PLANAR, OUT_PLANAR, LAYERS and RUN. A GPU has few spare
// instructions for each byte, so its builds also leave out what a batch cannot need: short or
// unaligned runs (RAGGED), masks other than rectangles (PERIODIC), and masks before the mix
// (EARLY_MASKS).

#ifdef AVX2
#include "avx2.h"
#endif

enum Shape { RECTANGLE, SQUARES, STRIPES, CELLS };
enum Fill { NORMALISED_COLOR, RAW_COLOR, GAUSSIAN_NOISE, RAW_NOISE };

struct Mask {
  int box[4];       // top, left, bottom, right; an empty box masks nothing
  int shape;
  int fill;
  u64 key;
  float color[3];
  float across[3];  // periodic shapes: (x, y, 1) to a position in periods
  float down[3];
  float threshold;  // the stripe's share of a period, or the chance that a cell is hidden
};

struct Mix {
  int box[4];    // taken whole from the partner
  int partner;
  float weight;  // the sample's own share outside the box
};

struct Layer {
  const void* image;
  float weight;
};

struct FinishArguments {
  const void* images;   // a dense batch, read where LAYERS is 0
  const Layer* layers;  // otherwise each sample is a weighted sum of LAYERS images
  const Mix* mixes;     // may be null
  const Mask* masks;
  void* result;
  u64 inverse_runs_per_row;  // see divide()
  u64 inverse_height;
  int count;
  int height;
  int width;
  int runs_per_block;
  int past_cache;       // the result is too large for a CPU's cache
  int mask_count;
  int masks_before_mix;
  float scale[3];       // input to normalised
  float shift[3];
  float raw_scale[3];   // 0..255 to normalised
  float raw_shift[3];
};

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

INLINE float widen(u8 value) { return byte_to_float(value); }
INLINE float widen(float value) { return value; }
INLINE float widen(Half value) { return half_to_float(value.bits); }
INLINE float widen(BFloat value) { return __uint_as_float(u32(value.bits) << 16); }

INLINE void narrow(float value, float& result) { result = value; }
INLINE void narrow(float value, Half& result) { result.bits = float_to_half(value); }
INLINE void narrow(float value, BFloat& result) {
  const u32 bits = __float_as_uint(value);
  result.bits = value == value ? (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16 : 0x7FC0u;
}

typedef float Run[CHANNELS][RUN];

struct Place { int y, x, length; };

// N values that a GPU moves in accesses of up to 16 bytes.
template <class T, int N>
struct alignas(SIMD ? sizeof(T) : sizeof(T) * N % 16 == 0 ? 16 : sizeof(T) * N % 8 == 0 ? 8 : 4)
    Packet {
  T values[N];

  __device__ static bool fits(const T* address, int length) {
    return !RAGGED || (length == N && u64(address) % alignof(Packet) == 0);
  }

  __device__ void load(const T* address, int length) {
    if (fits(address, length)) {
      *this = *reinterpret_cast<const Packet*>(address);
    } else {
      UNROLL for (int i = 0; i < N; ++i) values[i] = i < length ? address[i] : T{};
    }
  }

  __device__ void store(T* address, int length, bool past_cache) const {
    if (past_cache && length == N && write_past_cache<sizeof(values)>(values, address)) return;
    if (fits(address, length)) {
      *reinterpret_cast<Packet*>(address) = *this;
    } else {
      UNROLL for (int i = 0; i < N; ++i) if (i < length) address[i] = values[i];
    }
  }
};

INLINE u64 start_of(const FinishArguments& a, u32 sample) {
  return u64(sample) * u32(a.height * a.width * CHANNELS);
}

INLINE void read_run(const FinishArguments& a, const In* image, Place at, Run& run) {
  const u32 plane = a.height * a.width, pixel = at.y * a.width + at.x;
  if (IN_PLANAR) {
    UNROLL for (int c = 0; c < CHANNELS; ++c) {
      Packet<In, RUN> packet;
      packet.load(image + (c * plane + pixel), at.length);
      UNROLL for (int i = 0; i < RUN; ++i) run[c][i] = widen(packet.values[i]);
    }
  } else {
#if defined(AVX2) && !defined(AVX512)
    if (sizeof(In) == 1 && CHANNELS == 3 && at.length == RUN) {
      const u8* bytes = reinterpret_cast<const u8*>(image) + pixel * CHANNELS;
      for (int i = 0; i < RUN; i += 8, bytes += 24) {
        const __m256i pixels = halves_at(bytes, bytes + 8);
        for (int c = 0; c < CHANNELS; ++c)
          _mm256_storeu_ps(run[c] + i, pick_floats(pixels, c, c + 4, CHANNELS));
      }
      return;
    }
#endif
    Packet<In, RUN * CHANNELS> packet;
    packet.load(image + pixel * CHANNELS, at.length * CHANNELS);
    UNROLL for (int i = 0; i < RUN; ++i)
      UNROLL for (int c = 0; c < CHANNELS; ++c) run[c][i] = widen(packet.values[i * CHANNELS + c]);
  }
}

INLINE void write_run(const FinishArguments& a, Out* image, Place at, const Run& run) {
  const u32 plane = a.height * a.width, pixel = at.y * a.width + at.x;
  if (OUT_PLANAR) {
    UNROLL for (int c = 0; c < CHANNELS; ++c) {
      Packet<Out, RUN> packet;
      UNROLL for (int i = 0; i < RUN; ++i) narrow(run[c][i], packet.values[i]);
      packet.store(image + (c * plane + pixel), at.length, a.past_cache);
    }
  } else {
    Packet<Out, RUN * CHANNELS> packet;
    UNROLL for (int i = 0; i < RUN; ++i)
      UNROLL for (int c = 0; c < CHANNELS; ++c) narrow(run[c][i], packet.values[i * CHANNELS + c]);
    packet.store(image + pixel * CHANNELS, at.length * CHANNELS, a.past_cache);
  }
}

INLINE bool touches(const int* box, Place at) {
  return at.y >= box[0] && at.y < box[2] && max(at.x, box[1]) < min(at.x + at.length, box[3]);
}

INLINE bool spans(const int* box, int x) { return (x >= box[1]) & (x < box[3]); }

INLINE void find_hidden(const Mask& mask, Place at, int (&hidden)[RUN]) {
  UNROLL for (int i = 0; i < RUN; ++i) hidden[i] = spans(mask.box, at.x + i);
  if (!PERIODIC || mask.shape == RECTANGLE) return;
  float u[RUN], v[RUN];
  UNROLL for (int i = 0; i < RUN; ++i) {
    u[i] = mask.across[0] * (at.x + i) + (mask.across[1] * at.y + mask.across[2]);
    v[i] = mask.down[0] * (at.x + i) + (mask.down[1] * at.y + mask.down[2]);
  }
  if (mask.shape == CELLS) {
    UNROLL for (int i = 0; i < RUN; ++i) {
      const u32 cell = u32(int(v[i])) * 65536u + int(u[i]);
      hidden[i] &= unit_interval(random_bits(mask.key, cell)) < mask.threshold;
    }
  } else {
    UNROLL for (int i = 0; i < RUN; ++i) {
      const bool in_square =
          (u[i] - floorf(u[i]) >= mask.threshold) & (v[i] - floorf(v[i]) >= mask.threshold);
      hidden[i] &= in_square == (mask.shape == SQUARES);
    }
  }
}

INLINE void apply_masks(const FinishArguments& a, int sample, int first, int last, Place at,
                        Run& run) {
  for (int slot = first; slot < last; ++slot) {
    const Mask& mask = a.masks[i64(sample) * a.mask_count + slot];
    if (!touches(mask.box, at)) continue;
    int hidden[RUN];
    find_hidden(mask, at, hidden);
    const u64 key = mask.key;
    UNROLL for (int c = 0; c < CHANNELS; ++c) {
      const u32 counter = (u32(c) * a.height + at.y) * a.width + at.x;
      float fill[RUN];
      if (mask.fill == GAUSSIAN_NOISE) {
        UNROLL for (int i = 0; i < RUN; ++i) fill[i] = gaussian<Math::FAST>(key, counter + i);
      } else if (mask.fill == RAW_NOISE) {
        UNROLL for (int i = 0; i < RUN; ++i)
          fill[i] = multiply_add(int(random_bits(key, counter + i) >> 24), a.raw_scale[c],
                                 a.raw_shift[c]);
      } else {
        const float color = mask.fill == RAW_COLOR
                                ? multiply_add(mask.color[c], a.raw_scale[c], a.raw_shift[c])
                                : mask.color[c];
        UNROLL for (int i = 0; i < RUN; ++i) fill[i] = color;
      }
      UNROLL for (int i = 0; i < RUN; ++i) run[c][i] = hidden[i] ? fill[i] : run[c][i];
    }
  }
}

// A sample as its partner sees it: normalised, with the masks listed before the mix.
INLINE void read_sample(const FinishArguments& a, int sample, Place at, Run& run) {
  if (LAYERS == 0) {
    read_run(a, static_cast<const In*>(a.images) + start_of(a, sample), at, run);
  } else {
    UNROLL for (int c = 0; c < CHANNELS; ++c) UNROLL for (int i = 0; i < RUN; ++i) run[c][i] = 0;
    UNROLL for (int index = 0; index < LAYERS; ++index) {
      const Layer layer = a.layers[i64(sample) * LAYERS + index];
      if (layer.weight == 0) continue;
      Run part;
      read_run(a, static_cast<const In*>(layer.image), at, part);
      UNROLL for (int c = 0; c < CHANNELS; ++c) UNROLL for (int i = 0; i < RUN; ++i)
        run[c][i] = multiply_add(part[c][i], layer.weight, run[c][i]);
    }
  }
  UNROLL for (int c = 0; c < CHANNELS; ++c) UNROLL for (int i = 0; i < RUN; ++i)
    run[c][i] = multiply_add(run[c][i], a.scale[c], a.shift[c]);
  if (EARLY_MASKS) apply_masks(a, sample, 0, a.masks_before_mix, at, run);
}

// Exact for values below 2^31, given inverse = 2^63 / divisor + 1.
INLINE u32 divide(u32 value, u64 inverse) {
  return ((inverse >> 32) * value + (u64(u32(inverse)) * value >> 32)) >> 31;
}

#ifdef AVX2
#include "finish_avx2.h"
#endif

KERNEL finish(const FinishArguments a) {
  const u32 runs_per_row = (a.width + RUN - 1) / RUN;
  const u32 first = u32(blockIdx.x) * a.runs_per_block;
  const u32 runs = min(a.runs_per_block, int(a.count * a.height * runs_per_row - first));
  for (u32 index = first + thread_index(); index < first + runs; index += BLOCK) {
    const u32 row = divide(index, a.inverse_runs_per_row);
    const int sample = divide(row, a.inverse_height), x = (index - row * runs_per_row) * RUN;
    const Place at{int(row) - sample * a.height, x, RAGGED ? min(RUN, a.width - x) : RUN};

    const Mix mix = a.mixes ? a.mixes[sample] : Mix{{0, 0, 0, 0}, sample, 1};
#ifdef AVX2
    const int rest = min(runs_per_row - x / RUN, first + runs - index);  // of the row's runs
    if (finish_unmasked(a, sample, mix, {at.y, x, min(rest * RUN, a.width - x)})) {
      index += rest - 1;
      continue;
    }
#endif
    const bool cut = touches(mix.box, at);
    const bool all_cut = cut && spans(mix.box, x) && spans(mix.box, x + at.length - 1);
    Run run;
    read_sample(a, all_cut ? mix.partner : sample, at, run);
    if (!all_cut && (cut || mix.weight != 1)) {
      Run other;
      read_sample(a, mix.partner, at, other);
      if (mix.weight != 1) {
        UNROLL for (int c = 0; c < CHANNELS; ++c) UNROLL for (int i = 0; i < RUN; ++i)
          run[c][i] = multiply_add(run[c][i], mix.weight, other[c][i] * (1 - mix.weight));
      }
      if (cut) {
        UNROLL for (int c = 0; c < CHANNELS; ++c) UNROLL for (int i = 0; i < RUN; ++i)
          run[c][i] = spans(mix.box, x + i) ? other[c][i] : run[c][i];
      }
    }
    apply_masks(a, sample, a.masks_before_mix, a.mask_count, at, run);
    write_run(a, static_cast<Out*>(a.result) + start_of(a, sample), at, run);
  }
}
