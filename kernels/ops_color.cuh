// Ops that work on one pixel at a time.

// int(share * 255.0), without the double.
INLINE int to_level(float share) {
  const int level = int(share * 255);
  return level - (share * 256 - level < share);
}

// Through 8-bit HSV and back. Where a hue lies between two codes, the order of the roundings
// decides which one Pillow takes. This order takes the same for every colour.
INLINE u32 shift_hue(int r, int g, int b, int shift) {
  const int value = max(r, max(g, b)), least = min(r, min(g, b)), range = value - least;
  const int sector = r == value ? 0 : g == value ? 2 : 4;
  const int ahead = r == value ? b : g == value ? r : g;
  const float share = float(2 * value + least - r - g - b) / max(range, 1);
  const float sixths = ahead == least ? (sector + 1) - share : (sector - 1) + share;
  const float turns = sixths / 6;
  const int hue = (to_level(turns < 0 ? turns + 1 : turns) + shift) & 255;
  const float chroma = value * to_level(float(range) / max(value, 1));

  const auto channel = [=](int phase) {
    const int unwrapped = hue * 6 + phase * 255;
    const int position = unwrapped < 1530 ? unwrapped : unwrapped - 1530;
    const int fade = clamp(min(position, 1020 - position), 0, 255);
    const float product = chroma * fade + 32512;  // exact, as is either quotient
    return value - (SIMD ? int(product / 65025) : u32(product) / 65025);
  };
  return channel(5) | channel(3) << 8 | channel(1) << 16;
}

// Turns the hue by `sixths` of the circle, from 0 to 6, and scales saturation and value.
INLINE u32 change_hsv(int r, int g, int b, float sixths, float s_gain, float v_gain) {
  const int top = max(r, max(g, b)), range = top - min(r, min(g, b));
  const int place = r == top ? g - b : g == top ? b - r + 2 * range : r - g + 4 * range;
  const float turned = float(place) / max(range, 1) + sixths;
  const float hue = turned - (turned < 0 ? -6 : turned < 6 ? 0 : 6);
  const float value = at_most(top * v_gain, 255);
  const float chroma = value * at_most(range * s_gain / max(top, 1), 1);
  // Each channel is full within one sixth of its own hue, and least beyond two.
  const auto level = [=](float fade) {
    return u32(int(value + 0.5f - chroma * at_most(at_least_0(fade), 1)));
  };
  return level(2 - fabsf(hue - 3)) | level(fabsf(hue - 2) - 1) << 8 | level(fabsf(hue - 4) - 1) << 16;
}

// Replaces each RGB pixel by the three low bytes of `change(r, g, b)`.
template <class Change>
INLINE void change_rgb(View image, Change change) {
  if (!SIMD) {
    each_pixel<true>(image, [=](u8* pixel, int, int) {
      const u32 word = change(pixel[0], pixel[1], pixel[2]);
      UNROLL for (int c = 0; c < CHANNELS; ++c) pixel[c] = word >> 8 * c;
    });
    return;
  }
  // With bytes in the same loop, a CPU takes four vectors at once and runs out of registers.
  constexpr int RUN = 1024;
  u32 words[RUN];
  for_each({0, image.height}, (image.width + RUN - 1) / RUN, [&](int y, int run) {
    u8* pixels = image.at(y, run * RUN);
    const int count = min(RUN, image.width - run * RUN);
    int in_vectors = 0;
#ifdef AVX2
    in_vectors = count / 8 * 8;
    for (int i = 0; i < in_vectors; i += 8)
      _mm256_storeu_si256((__m256i*)(words + i), load_8_pixels(pixels + 3 * i));
#endif
    for (int i = in_vectors; i < count; ++i)
      words[i] = pixels[3 * i] | pixels[3 * i + 1] << 8 | pixels[3 * i + 2] << 16;
    for (int i = 0; i < count; ++i)
      words[i] = change(words[i] & 255, words[i] >> 8 & 255, words[i] >> 16);
#ifdef AVX2
    for (int i = 0; i < in_vectors; i += 8)
      store_8_pixels(_mm256_loadu_si256((__m256i*)(words + i)), pixels + 3 * i);
#endif
    for (int i = in_vectors; i < count; ++i)
      for (int c = 0; c < 3; ++c) pixels[3 * i + c] = words[i] >> 8 * c;
  });
}

INLINE void add_noise(const Op& op, View image, Range rows) {
  const float offset = op.option * 0x1p-16f + 0.5f, sigma = op.value;
  const u64 key = op.key;
  const int values = image.width * CHANNELS;
  for_each(rows, values, [=](int y, int i) {
    const float noise = sigma * gaussian<Math::PORTABLE>(key, u32(y) * values + i) + offset;
    image.at(y, 0)[i] = clamp(int(image.at(y, 0)[i] + noise), 0, 255);
  });
}

// Blends in the partner's source pixels, from (top, left) on.
INLINE void pair_with(const Chain partner, bool planar, float weight, View image, int top, int left) {
  const View shared{image.pixels, image.pitch, clamp(partner.size[0] - top, 0, image.height),
                    clamp(partner.size[1] - left, 0, image.width)};
  if (SIMD && !planar) {  // both rows are runs of bytes, which a CPU takes as vectors
    for_each({0, shared.height}, shared.width * CHANNELS, [=](int y, int i) {
      const u8* other = partner.source + (i64(top + y) * partner.size[1] + left) * CHANNELS;
      shared.at(y, 0)[i] = blend(shared.at(y, 0)[i], other[i], weight);
    });
  } else {
    each_pixel<true>(shared, [=](u8* pixel, int y, int x) {
      const i64 index = i64(top + y) * partner.size[1] + left + x;
      UNROLL for (int c = 0; c < CHANNELS; ++c)
        pixel[c] = blend(pixel[c], source_value(partner, planar, index, c), weight);
    });
  }
  // Beyond a smaller partner lies black.
  const View beside{image.at(0, shared.width), image.pitch, shared.height, image.width - shared.width};
  const View below{image.at(shared.height, 0), image.pitch, image.height - shared.height, image.width};
  const auto darken = [=](u8* pixel, int, int) {
    UNROLL for (int c = 0; c < CHANNELS; ++c) pixel[c] = blend(pixel[c], 0, weight);
  };
  each_pixel<true>(beside, darken);
  each_pixel<true>(below, darken);
}

INLINE void change_colors(const Op& op, View image) {
  const float value = op.value;
  const u8 fill[3] = {op.fill[0], op.fill[1], op.fill[2]};
#ifdef AVX2
  if (CHANNELS == 3 && (op.code == COLOR || op.code == PERMUTE)) {
    int done = 0;
    for (int y = 0; y < image.height; ++y)
      done = op.code == COLOR ? saturate_in_vectors(image.at(y, 0), image.width, value)
                              : permute_in_vectors(image.at(y, 0), image.width, fill);
    image = image.from_column(done);
  }
#endif
  if (op.code == COLOR) {
    each_pixel<true>(image, [=](u8* pixel, int, int) {
      const int grey = luma(pixel);
      UNROLL for (int c = 0; c < CHANNELS; ++c) pixel[c] = blend(grey, pixel[c], value);
    });
  } else if (op.code == HUE) {
    const int shift = int(value);
    if constexpr (CHANNELS == 3)
      change_rgb(image, [=](int r, int g, int b) { return shift_hue(r, g, b, shift); });
  } else if (op.code == HSV) {
    const float sixths = u32(op.matrix[0]) * 0x1p-32f * 6;
    const float s_gain = op.matrix[1] * 0x1p-32f, v_gain = op.matrix[2] * 0x1p-32f;
    const auto change = [=](int r, int g, int b) {
      return change_hsv(r, g, b, sixths, s_gain, v_gain);
    };
    if constexpr (CHANNELS == 3) change_rgb(image, change);
    else each_pixel<true>(image, [=](u8* grey, int, int) { *grey = change(*grey, *grey, *grey); });
  } else if (op.code == PERMUTE) {
    if constexpr (CHANNELS == 3) each_pixel<true>(image, [=](u8* pixel, int, int) {
      const int all = pixel[0] | pixel[1] << 8 | pixel[2] << 16;
      UNROLL for (int c = 0; c < CHANNELS; ++c) pixel[c] = all >> 8 * (fill[c] & 3);
    });
  } else {
    each_pixel<true>(image, [=](u8* pixel, int, int) {
      UNROLL for (int c = 0; c < CHANNELS; ++c) pixel[c] = fill[c];
    });
  }
}
