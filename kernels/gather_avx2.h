// The two passes of a resize with AVX2, in the same arithmetic as the general code.

#include "avx2.h"

constexpr int ROW_RUN = 64;

// Takes ROW_RUN values at a time, so there are at least as many.
OWN_FUNCTION void sum_rows(const u8* top, i64 pitch, const float* weights, int taps, int values,
                           float* __restrict__ line) {
  in_overlapping_runs<ROW_RUN>(values, [=](int first) {
    const u8* row = top + first;
    Floats<8> sums[ROW_RUN / 8];
    for (int i = 0; i < ROW_RUN / 8; ++i) sums[i] = floats_at<8>(row + 8 * i) * weights[0];
    for (int tap = 1; tap < taps; ++tap) {
      row += pitch;
      for (int i = 0; i < ROW_RUN / 8; ++i)
        sums[i] = _mm256_fmadd_ps(floats_at<8>(row + 8 * i), _mm256_set1_ps(weights[tap]), sums[i]);
    }
    // The hardware does not foresee the short rows of a crop.
    __builtin_prefetch(row + 3 * pitch), __builtin_prefetch(row + 4 * pitch);
    for (int i = 0; i < ROW_RUN / 8; ++i) _mm256_storeu_ps(line + first + 8 * i, sums[i]);
  });
}

// Takes eight result pixels at a time, so `count` is at least 8. The halves of sums[i] are the
// pixels i and i + 4.
template <int TAPS>
OWN_FUNCTION void filter_pairs(const float* line, const int* firsts, const float* weights, int count,
                               int taps, u8* __restrict__ result) {
  in_overlapping_runs<8>(count, [=](int x) {
    const float* pixels[8];
    for (int i = 0; i < 8; ++i) pixels[i] = line + u32(firsts[x + i]);
    __m256 sums[4];
    const auto add = [&](i64 tap, bool fresh) {
      const __m256i all_weights = _mm256_loadu_si256((const __m256i*)(weights + tap * count + x));
      for (int i = 0; i < 4; ++i) {
        const __m256i values = halves_at(pixels[i] + tap * CHANNELS, pixels[i + 4] + tap * CHANNELS);
        const __m256i own = _mm256_set1_epi32(0x03020100 + 0x04040404 * i);
        const __m256 term = __m256(values) * __m256(_mm256_shuffle_epi8(all_weights, own));
        sums[i] = fresh ? term : sums[i] + term;
      }
    };
    add(0, true);
    for (int tap = 1; tap < (TAPS ? TAPS : taps); ++tap) add(tap, false);
    for (__m256& sum : sums) sum += 0.5f;
    store_8_pixels(pack_levels(sums), result + x * CHANNELS);
  });
}
