// The usual case with AVX2, in the same arithmetic as the general code: unmasked RGB bytes become
// planes of floats. It takes the rest of a row at once, and keeps its values in registers.

constexpr bool IS_USUAL_BUILD =
    sizeof(In) == 1 && sizeof(Out) == 4 && CHANNELS == 3 && !IN_PLANAR && OUT_PLANAR && LAYERS == 0;
constexpr int LINE_FLOATS = 16;  // in a cache line
constexpr int PREFETCH_BYTES = 1024;

// Streaming stores are slow if they go to three planes in turn, so each plane is a pass.
OWN_FUNCTION void finish_plane(const FinishArguments& a, int sample, const Mix mix, Place at, int c) {
  const u64 plane = a.height * a.width, row = at.y * a.width;
  const u8* own = static_cast<const u8*>(a.images) + start_of(a, sample) + row * 3;
  const u8* other = static_cast<const u8*>(a.images) + start_of(a, mix.partner) + row * 3;
  float* result = static_cast<float*>(a.result) + start_of(a, sample) + c * plane + row;
  const bool streams = a.past_cache && u64(result) % 64 == 0, cuts = touches(mix.box, at);
  const __m256 scale = _mm256_set1_ps(a.scale[c]), shift = _mm256_set1_ps(a.shift[c]);

  const auto normalised = [=](const u8* image, int x) {
    const u8* pixels = image + 3 * x;
    __builtin_prefetch(pixels + PREFETCH_BYTES);
    return _mm256_fmadd_ps(pick_floats(halves_at(pixels, pixels + 8), c, c + 4, 3), scale, shift);
  };
  const auto blended = [=](int x) {
    const __m256 theirs = normalised(other, x) * (1 - mix.weight);
    return _mm256_fmadd_ps(normalised(own, x), _mm256_set1_ps(mix.weight), theirs);
  };
  const auto write = [=](auto values_at) {
    for (int x = at.x; x < at.x + at.length; x += 8) {
      if (streams) _mm256_stream_ps(result + x, values_at(x));
      else _mm256_storeu_ps(result + x, values_at(x));
    }
  };
  if (cuts) {
    write([=](int x) {
      const auto columns = VectorOf<int, 8>::Type{0, 1, 2, 3, 4, 5, 6, 7} + x;
      const auto cut = (columns >= mix.box[1]) & (columns < mix.box[3]);
      return _mm256_blendv_ps(blended(x), normalised(other, x), __m256(cut));
    });
  } else if (mix.weight != 1) {
    write(blended);
  } else {
    write([=](int x) { return normalised(own, x); });
  }
}

// Says whether it could.
INLINE bool finish_unmasked(const FinishArguments& a, int sample, const Mix& mix, Place at) {
  if (!IS_USUAL_BUILD || a.width % LINE_FLOATS) return false;
  for (int slot = 0; slot < a.mask_count; ++slot) {
    const auto hides = [&](i64 image) { return touches(a.masks[image * a.mask_count + slot].box, at); };
    if (hides(sample) || (slot < a.masks_before_mix && hides(mix.partner))) return false;
  }
  for (int c = 0; c < 3; ++c) finish_plane(a, sample, mix, at, c);
  return true;
}
