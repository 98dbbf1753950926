// Colour ops on a row with AVX2. Each gives how many values or pixels it took, and leaves the rest.

// As blend() does, before the levels are packed.
INLINE __m256 blend_8(__m256 base, __m256 values, float factor) {
  return _mm256_min_ps(base + factor * (values - base) + 0.5f, _mm256_set1_ps(255));
}

INLINE int blend_in_vectors(float base, u8* values, int count, float factor) {
  int done = 0;
  for (; done + 32 <= count; done += 32) {
    __m256 mixed[4];
    for (int i = 0; i < 4; ++i)
      mixed[i] = blend_8(_mm256_set1_ps(base), floats_at<8>(values + done + 8 * i), factor);
    store_32_values(mixed, values + done);
  }
  return done;
}

// Green's weight takes 16 bits, so it is added in two halves.
INLINE __m256i luma_of_8(__m256i pixels) {
  const auto weighted = [=](int first, int weight) {
    const int picks = 0x80018000 + first;
    const __m256i pair = _mm256_shuffle_epi8(
        pixels, _mm256_setr_epi32(picks, picks + 0x40004, picks + 0x80008, picks + 0xC000C,
                                  picks, picks + 0x40004, picks + 0x80008, picks + 0xC000C));
    return _mm256_madd_epi16(pair, _mm256_set1_epi32(LUMA_GREEN / 2 << 16 | weight));
  };
  const __m256i sum = _mm256_add_epi32(weighted(0, LUMA_RED), weighted(2, LUMA_BLUE));
  return _mm256_srli_epi32(_mm256_add_epi32(sum, _mm256_set1_epi32(1 << 15)), 16);
}

INLINE int add_luma_in_vectors(const u8* pixels, int count, u32& total) {
  __m256i sums = _mm256_setzero_si256();
  int done = 0;
  for (; done + 8 <= count; done += 8)
    sums = _mm256_add_epi32(sums, luma_of_8(load_8_pixels(pixels + 3 * done)));
  for (int i = 0; i < 8; ++i) total += __v8su(sums)[i];
  return done;
}

template <class Change>
INLINE int change_in_vectors(u8* pixels, int count, Change change) {
  int done = 0;
  for (; done + 8 <= count; done += 8)
    store_8_pixels(change(load_8_pixels(pixels + 3 * done)), pixels + 3 * done);
  return done;
}

INLINE int saturate_in_vectors(u8* pixels, int count, float factor) {
  const __m256i by_pixel = _mm256_setr_epi32(0x0C080400, 0x0D090501, 0x0E0A0602, 0x0F0B0703,
                                             0x0C080400, 0x0D090501, 0x0E0A0602, 0x0F0B0703);
  return change_in_vectors(pixels, count, [=](__m256i words) {
    const __m256 grey = _mm256_cvtepi32_ps(luma_of_8(words));
    __m256 channels[4] = {};
    for (int c = 0; c < 3; ++c) channels[c] = blend_8(grey, pick_floats(words, c, c, 4), factor);
    return _mm256_shuffle_epi8(pack_levels(channels), by_pixel);
  });
}

INLINE int permute_in_vectors(u8* pixels, int count, const u8* from) {
  const int first = (from[0] & 3) | (from[1] & 3) << 8 | (from[2] & 3) << 16, next = 0x040404;
  const __m256i picks = _mm256_broadcastsi128_si256(
      _mm_setr_epi32(first, first + next, first + 2 * next, first + 3 * next));
  return change_in_vectors(pixels, count, [=](__m256i words) { return _mm256_shuffle_epi8(words, picks); });
}
