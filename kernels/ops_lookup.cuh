// Ops that map each value through a table. Three of them first measure the whole image.

// What a band knows of its pixels, and then of the whole image's.
union alignas(16) Statistics {
  u32 histogram[CHANNELS][256];
  u64 total_luma;
};

INLINE u8* bytes_of(Statistics& statistics) { return reinterpret_cast<u8*>(&statistics); }

struct LookupTables {
  Statistics statistics;
  u8 lookup[CHANNELS][256];
};

INLINE bool needs_statistics(int code) { return code >= CONTRAST && code <= EQUALIZE; }

INLINE void measure(int code, View band, Statistics& own) {
  if (code == CONTRAST) {
    if (thread_index() == 0) own.total_luma = 0;
    __syncthreads();
    u64 sum = 0;
    if (SIMD) {  // twice as many narrow sums fit in a vector
      for (int y = 0; y < band.height; ++y)
        for (int left = 0; left < band.width; left += 1 << 24) {
          u32 part = 0;
          View run{band.at(y, left), band.pitch, 1, min(band.width - left, 1 << 24)};
#ifdef AVX2
          if (CHANNELS == 3) run = run.from_column(add_luma_in_vectors(run.pixels, run.width, part));
#endif
          each_pixel<false>(run, [&](const u8* pixel, int, int) { part += luma(pixel); });
          sum += part;
        }
    } else {
      each_pixel<false>(band, [&](const u8* pixel, int, int) { sum += luma(pixel); });
    }
    atomicAdd(&own.total_luma, sum);
    return;
  }
  for (int i = thread_index(); i < CHANNELS * 256; i += BLOCK) own.histogram[i / 256][i % 256] = 0;
  __syncthreads();
  each_pixel<false>(band, [&](const u8* pixel, int, int) {
    UNROLL for (int c = 0; c < CHANNELS; ++c) atomicAdd(&own.histogram[c][pixel[c]], 1u);
  });
}

// The sums are of integers, so they do not depend on how the image was cut into bands.
INLINE void add_up(int code, const Statistics* parts, int count, Statistics& all) {
  if (code == CONTRAST) {
    if (thread_index() == 0) all.total_luma = 0;
    __syncthreads();
    for (int i = thread_index(); i < count; i += BLOCK) atomicAdd(&all.total_luma, parts[i].total_luma);
    return;
  }
  for (int i = thread_index(); i < CHANNELS * 256; i += BLOCK) {
    u32 sum = 0;
    for (int part = 0; part < count; ++part) sum += parts[part].histogram[i / 256][i % 256];
    all.histogram[i / 256][i % 256] = sum;
  }
}

INLINE void tabulate_histogram_op(int code, u64 pixels, const u32* histogram, u8* lookup) {
  int low = 0, high = 255;
  while (!histogram[low]) ++low;
  while (!histogram[high]) --high;
  if (code == AUTO_CONTRAST) {
    const int range = max(high - low, 1);
    for (int v = thread_index() % LANES; v < 256; v += LANES)
      lookup[v] = high == low ? v : clamp((v - low) * 255 / range, 0, 255);
    return;
  }
  const u32 step = (u32(pixels) - histogram[high]) / 255;
  u32 below = 0;
  for (int v = thread_index() % LANES, counted = 0; v < 256; v += LANES) {
    while (counted < v) below += histogram[counted++];
    lookup[v] = step == 0 ? v : min(255, int((below + step / 2) / step));
  }
}

INLINE u8 map_value(const Op& op, int v, int mean) {
  switch (op.code) {
    case INVERT: return 255 - v;
    case SOLARIZE: return v < op.value ? v : 255 - v;
    case SOLARIZE_ADD: return v < 128 ? clamp(v + int(op.value), 0, 255) : v;
    case POSTERIZE: return v & 0xFF00 >> clamp(int(op.value), 0, 8);
    default: return blend(mean, v, op.value);
  }
}

// A CPU computes a vector faster than it looks one up. Each op gets a loop of its own, on bytes.
INLINE void compute_values(const Op& op, int mean, View band) {
  int first = 0;
  const auto replace_each = [&](auto change) {
    for (int y = 0; y < band.height; ++y) {
      u8* row = band.at(y, 0);
      for (int i = first, end = band.width * CHANNELS; i < end; ++i) row[i] = change(row[i]);
    }
  };
  if (op.code == POSTERIZE) {
    const u8 kept = map_value(op, 255, mean);
    replace_each([=](u8 v) { return v & kept; });
  } else if (op.code == SOLARIZE_ADD) {
    const short addend = clamp(int(op.value), -255, 255);
    replace_each([=](u8 v) { return v < 128 ? clamp(short(v + addend), 0, 255) : v; });
  } else if (op.code < BRIGHTNESS) {
    int kept = 0;
    while (kept < 256 && map_value(op, kept, mean) == kept) ++kept;
    const u8 threshold = kept;
    if (kept < 256) replace_each([=](u8 v) { return v < threshold ? v : u8(~v); });
  } else {
    const float factor = op.value;
#ifdef AVX2
    for (int y = 0; y < band.height; ++y)
      first = blend_in_vectors(mean, band.at(y, 0), band.width * CHANNELS, factor);
#endif
    replace_each([=](u8 v) { return blend(mean, v, factor); });
  }
}

#if defined(AVX512) && defined(__AVX512VBMI__)
#include <immintrin.h>

// The whole table fits in four vectors.
INLINE void look_up_in_vectors(const u8* table, View band) {
  __m512i parts[4];
  for (int i = 0; i < 4; ++i) parts[i] = _mm512_loadu_si512(table + 64 * i);
  for (int y = 0; y < band.height; ++y) {
    u8* values = band.at(y, 0);
    for (int left = band.width * CHANNELS; left > 0; left -= 64, values += 64) {
      const __mmask64 lanes = left >= 64 ? ~0ull : (1ull << left) - 1;
      const __m512i old = _mm512_maskz_loadu_epi8(lanes, values);
      const __m512i low = _mm512_permutex2var_epi8(parts[0], old, parts[1]);
      const __m512i high = _mm512_permutex2var_epi8(parts[2], old, parts[3]);
      const __m512i mapped = _mm512_mask_blend_epi8(_mm512_movepi8_mask(old), low, high);
      _mm512_mask_storeu_epi8(values, lanes, mapped);
    }
  }
}
#endif

// `pixels` counts the image that `tables.statistics` describes.
INLINE void map_values(const Op& op, View band, u64 pixels, LookupTables& tables) {
  if (op.code == AUTO_CONTRAST || op.code == EQUALIZE) {
    for (int c = thread_index() / LANES; c < CHANNELS; c += BLOCK / LANES)
      tabulate_histogram_op(op.code, pixels, tables.statistics.histogram[c], tables.lookup[c]);
  } else {
    const int mean =
        op.code == CONTRAST ? (2 * tables.statistics.total_luma + pixels) / (2 * pixels) : 0;
#if defined(AVX512) && defined(__AVX512VBMI__)
    for (int v = 0; v < 256; ++v) tables.lookup[0][v] = map_value(op, v, mean);
    return look_up_in_vectors(tables.lookup[0], band);
#endif
    if (SIMD) return compute_values(op, mean, band);
    for (int i = thread_index(); i < CHANNELS * 256; i += BLOCK)
      tables.lookup[i / 256][i % 256] = map_value(op, i % 256, mean);
  }
  __syncthreads();
  each_pixel<true>(band, [&](u8* pixel, int, int) {
    UNROLL for (int c = 0; c < CHANNELS; ++c) pixel[c] = tables.lookup[c][pixel[c]];
  });
}
