// The primitives of scalar.hpp for AVX2 with FMA and F16C.
#pragma once

#include "simd/avx_common.hpp"
#include "simd/tile.hpp"

namespace nyb::avx2 {

constexpr Tiles kTiles{.few_rows = 8, .narrow = {4, 2}, .wide = {4, 2}, .wide_grouped = {4, 2}, .floats = {6, 2}};

inline U32 dot_pairs(U32 sum, U32 a, U32 b) { return sum + lanes(_mm256_madd_epi16(raw(a), raw(b))); }

// A partial sum is two int16 per lane. They may wrap on the way, as long as the end result fits: starting from the
// zero point's term lets a whole group of 4, 5 or 6-bit centred codes add up before widening.
template <int kBits, int kZero>
struct Dot {
  static constexpr int kLargestCode = kZero > 0 ? kZero : (1 << kBits) - 1;
  static constexpr int kQuadsThatFit = INT16_MAX / (2 * kLargestCode * 127);
  static constexpr int kMostQuads = kQuadsThatFit < 32 ? kQuadsThatFit : 32;  // 64 would promise an int32

  static uint32_t start(uint32_t front_sum, uint32_t back_sum) {
    return (-kZero * front_sum & 0xffff) | -kZero * back_sum << 16;
  }

  static U32 add(U32 partial, U32 codes, U32 activations) {
    return settled(lanes(_mm256_add_epi16(raw(partial), _mm256_maddubs_epi16(raw(codes), raw(activations)))));
  }

  static U32 finish(U32 partial) { return lanes(_mm256_madd_epi16(raw(partial), _mm256_set1_epi16(1))); }
  static U32 finish(U32 partial, U32 factor) {
    const U32 low_half_twice{0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c,
                             0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c};
    return lanes(_mm256_madd_epi16(raw(partial), _mm256_shuffle_epi8(raw(factor), raw(low_half_twice))));
  }
};

// maddubs would saturate on 8-bit codes, so they are centred and give their signs to the activations.
template <>
struct Dot<8, 128> {
  static constexpr int kMostQuads = 64;

  static uint32_t start(uint32_t /*front_sum*/, uint32_t /*back_sum*/) { return 0; }

  static U32 add(U32 partial, U32 codes, U32 activations) {
    const __m256i centred = raw(codes ^ 0x80808080);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(raw(activations), centred));
    return settled(dot_pairs(partial, lanes(pairs), splat(0x00010001U)));
  }

  static U32 finish(U32 partial) { return partial; }
  static U32 finish(U32 partial, U32 factor) { return partial * factor; }
};

// -128 cannot change its sign, so here both sides are widened to int16: the even bytes, then the odd ones.
template <>
struct Dot<8, 0> : Dot<8, 128> {
  static U32 add(U32 partial, U32 codes, U32 activations) {
    const auto high_bytes = [](U32 value) { return lanes(_mm256_srai_epi16(raw(value), 8)); };
    partial = dot_pairs(partial, codes & 0x00ff00ff, high_bytes(activations << 8));
    return settled(dot_pairs(partial, codes >> 8 & 0x00ff00ff, high_bytes(activations)));
  }
};

}  // namespace nyb::avx2
