// A warp's interior with AVX2, in the same arithmetic as the general code.

// Where a row is only shifted, all its pixels have the same weights, and its values lie in turn.
// A fraction of zero leaves one tap, so this blends either columns or rows.
template <int TAPS>
OWN_FUNCTION void shift_row(View from, u64 u, u64 v, u8* __restrict__ result, int values) {
  const bool sideways = fraction_of(u) != 0;
  const u8* start = sideways ? from.at(first_tap<2>(v), first_tap<TAPS>(u))
                             : from.at(first_tap<TAPS>(v), first_tap<2>(u));
  const i64 step = sideways ? CHANNELS : from.pitch;
  const float fraction = fraction_of(sideways ? u : v);
  in_overlapping_runs<32>(values, [=](int first) {
    __m256 levels[4];
    for (int i = 0; i < 4; ++i) {
      const auto tap_at = [=](int tap) { return floats_at<8>(start + tap * step + first + 8 * i); };
      levels[i] = interpolate<TAPS>(tap_at, fraction);
    }
    store_32_values(levels, result + first);
  });
}

// Otherwise eight pixels at a time: the halves of pairs[i] are the pixels i and i + 4.
template <int TAPS, bool BLENDS_COLUMNS>
OWN_FUNCTION void warp_pairs(View from, u64 u, u64 v, u64 du, u64 dv, u8* __restrict__ result,
                             int count) {
  in_overlapping_runs<8>(count, [=](int first) {
    __m256 pairs[4];
    for (int i = 0; i < 4; ++i) {
      const u64 x = first + i;
      const auto corner = [=](u64 x) {
        return from.at(first_tap<TAPS>(v + dv * x), first_tap<TAPS>(u + du * x));
      };
      const auto fractions = [=](u64 start, u64 step) {
        const VectorOf<u32, 8>::Type ahead{0, 0, 0, 0, 4, 4, 4, 4};
        const auto bits = u32(start + step * x - HALF) + ahead * u32(step);
        return _mm256_cvtepi32_ps(__m256i(bits >> 8)) * 0x1p-24f;
      };
      const u8 *low = corner(x), *high = corner(x + 4);
      __m256i rows[TAPS];
      for (i64 row = 0; row < TAPS; ++row)
        rows[row] = halves_at(low + row * from.pitch, high + row * from.pitch);
      const __m256 dx = fractions(u, du), dy = fractions(v, dv);
      const auto column_at = [&](int column) {
        const int byte = column * CHANNELS;
        return interpolate<TAPS>([&](int row) { return pick_floats(rows[row], byte, byte, 1); }, dy);
      };
      pairs[i] = BLENDS_COLUMNS ? interpolate<TAPS>(column_at, dx) : column_at(TAPS / 2 - 1);
    }
    store_8_pixels(pack_levels(pairs), result + first * CHANNELS);
  });
}

// Of the next `most` pixels of a row, writes those up to the last interior one, and says how many.
// The first is interior.
template <int TAPS>
INLINE int warp_interior(View from, u64 u, u64 v, u64 du, u64 dv, u8* result, int most) {
  // Larger steps might wrap round, and so leave the interior between two pixels that lie in it.
  const auto is_tame = [=](u64 step) { return fabs(double(i64(step))) * most < 0x1p62; };
  if (most < 8 || !is_tame(du) || !is_tame(dv)) return 0;
  int count = 1;
  for (int step = 1 << (31 - __builtin_clz(most)); step; step /= 2) {
    const int last = count + step - 1;
    if (last < most && is_interior<TAPS>(from, u + du * last, v + dv * last)) count += step;
  }
  if (count < 8) return 0;
  const bool unscaled = du == 2 * HALF, blends_columns = !unscaled || fraction_of(u) != 0;
  const int values = count * CHANNELS;
  if (unscaled && dv == 0 && values >= 32 && !(blends_columns && fraction_of(v) != 0)) {
    shift_row<TAPS>(from, u, v, result, values);
  } else {
    const auto paint = blends_columns ? warp_pairs<TAPS, true> : warp_pairs<TAPS, false>;
    paint(from, u, v, du, dv, result, count);
  }
  return count;
}
