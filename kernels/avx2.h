// Moves between bytes and vectors of floats with AVX2, for which a compiler finds only slow ways.
// Each half of a vector is often one pixel, since shuffles within the halves are the fast ones.

#include <immintrin.h>

// Shows `visit` the start of each run of LENGTH, where `count` is at least that. The last run moves
// back to end at `count`, so it may cover some values again.
template <int LENGTH, class Visit>
INLINE void in_overlapping_runs(int count, Visit visit) {
  for (int first = 0; first < count; first += LENGTH) visit(min(first, count - LENGTH));
}

template <>
inline __attribute__((always_inline)) Floats<8> floats_at<8>(const u8* address) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)address)));
}

INLINE __m256i halves_at(const void* low, const void* high) {
  const __m256i first = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i*)low));
  return _mm256_inserti128_si256(first, _mm_loadu_si128((const __m128i*)high), 1);
}

// Four bytes of each half, `step` apart, from the byte `low` of one and `high` of the other.
INLINE __m256 pick_floats(__m256i bytes, int low, int high, int step) {
  constexpr int ZEROS = 0x80808000;  // a shuffle writes zero where an index has its top bit set
  const int a = ZEROS + low, b = ZEROS + high;
  const __m256i picks = _mm256_setr_epi32(a, a + step, a + 2 * step, a + 3 * step,
                                          b, b + step, b + 2 * step, b + 3 * step);
  return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, picks));
}

// Truncates and clips to 0..255. Each half of the result comes from that half of the four vectors.
INLINE __m256i pack_levels(const __m256 (&values)[4]) {
  const auto shorts = [&](int i) {
    return _mm256_packs_epi32(_mm256_cvttps_epi32(values[i]), _mm256_cvttps_epi32(values[i + 1]));
  };
  return _mm256_packus_epi16(shorts(0), shorts(2));
}

INLINE void store_32_values(const __m256 (&values)[4], u8* result) {
  const __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256((__m256i*)result, _mm256_permutevar8x32_epi32(pack_levels(values), in_order));
}

// Eight RGB pixels, each in the low bytes of a word.
INLINE __m256i load_8_pixels(const u8* pixels) {
  const __m256i picks = _mm256_setr_epi32(0x80020100, 0x80050403, 0x80080706, 0x800B0A09,
                                          0x80060504, 0x80090807, 0x800C0B0A, 0x800F0E0D);
  return _mm256_shuffle_epi8(halves_at(pixels, pixels + 8), picks);
}

// Each pixel is in the low bytes of a word.
INLINE void store_8_pixels(__m256i pixels, u8* result) {
  const __m128i channels = CHANNELS == 3 ? _mm_setr_epi32(0x04020100, 0x09080605, 0x0E0D0C0A, 0)
                                         : _mm_setr_epi32(0x0C080400, 0, 0, 0);
  const __m256i words = CHANNELS == 3 ? _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0)
                                      : _mm256_setr_epi32(0, 4, 0, 0, 0, 0, 0, 0);
  const __m256i bytes = _mm256_permutevar8x32_epi32(
      _mm256_shuffle_epi8(pixels, _mm256_broadcastsi128_si256(channels)), words);
  const __m128i start = _mm256_castsi256_si128(bytes);
  if (CHANNELS == 1) return _mm_storel_epi64((__m128i*)result, start);
  _mm_storeu_si128((__m128i*)result, start);
  _mm_storel_epi64((__m128i*)(result + 16), _mm256_extracti128_si256(bytes, 1));
}
