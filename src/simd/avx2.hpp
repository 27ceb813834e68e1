// The primitives of scalar.hpp for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "simd/tile.hpp"

namespace nyb::avx2 {

constexpr int kLanes = 8;
using F32 = float __attribute__((vector_size(32)));
using U32 = uint32_t __attribute__((vector_size(32)));
using U16 = uint16_t __attribute__((vector_size(16)));

constexpr Tiles kTiles{.few_rows = 8, .narrow = {4, 2}, .wide = {4, 2}, .wide_grouped = {4, 2}, .floats = {6, 2}};

inline __m256i raw(U32 value) { return __builtin_bit_cast(__m256i, value); }
inline U32 lanes(__m256i value) { return __builtin_bit_cast(U32, value); }

inline F32 splat(float value) { return _mm256_set1_ps(value); }
inline U32 splat(uint32_t value) { return lanes(_mm256_set1_epi32(static_cast<int>(value))); }

inline F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
inline F32 sqrt(F32 value) { return _mm256_sqrt_ps(value); }
inline F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
inline F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }

inline F32 to_float(U32 signed_value) { return _mm256_cvtepi32_ps(raw(signed_value)); }
inline U32 truncate(F32 value) { return lanes(_mm256_cvttps_epi32(value)); }

inline __m128i low_half(U32 value) { return _mm256_castsi256_si128(raw(value)); }
inline __m128i high_half(U32 value) { return _mm256_extracti128_si256(raw(value), 1); }

inline U32 widen(U16 value) { return lanes(_mm256_cvtepu16_epi32(__builtin_bit_cast(__m128i, value))); }
inline U16 narrow(U32 value) { return __builtin_bit_cast(U16, _mm_packus_epi32(low_half(value), high_half(value))); }
inline U32 load_bytes(const void* from) { return lanes(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
inline void store_bytes(void* to, U32 value) {
  const __m128i words = _mm_packs_epi32(low_half(value), high_half(value));
  _mm_storeu_si64(to, _mm_packs_epi16(words, words));
}

inline F32 from_half(U16 half) { return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, half)); }
inline U16 to_half(F32 value) { return __builtin_bit_cast(U16, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

inline U32 lookup(const uint8_t* table, U32 indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(table));
  return lanes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), raw(indices)));
}

template <class Combine>
inline uint32_t reduce(U32 value, Combine combine) {
  __m128i folded = combine(low_half(value), high_half(value));
  folded = combine(folded, _mm_shuffle_epi32(folded, 0b01001110));
  return _mm_cvtsi128_si32(combine(folded, _mm_shuffle_epi32(folded, 0b10110001)));
}

inline uint32_t max_of_lanes(U32 value) {
  return reduce(value, [](__m128i a, __m128i b) { return _mm_max_epu32(a, b); });
}
inline uint32_t sum_of_lanes(U32 value) {
  return reduce(value, [](__m128i a, __m128i b) { return _mm_add_epi32(a, b); });
}

// Transposes the 4 x 4 words in each 128 bits.
inline void transpose(const U32* in, U32* out) {
  const __m256i low01 = _mm256_unpacklo_epi32(raw(in[0]), raw(in[1]));
  const __m256i low23 = _mm256_unpacklo_epi32(raw(in[2]), raw(in[3]));
  const __m256i high01 = _mm256_unpackhi_epi32(raw(in[0]), raw(in[1]));
  const __m256i high23 = _mm256_unpackhi_epi32(raw(in[2]), raw(in[3]));
  out[0] = lanes(_mm256_unpacklo_epi64(low01, low23));
  out[1] = lanes(_mm256_unpackhi_epi64(low01, low23));
  out[2] = lanes(_mm256_unpacklo_epi64(high01, high23));
  out[3] = lanes(_mm256_unpackhi_epi64(high01, high23));
}

[[gnu::always_inline]] inline void load_columns(const std::byte* base, const int64_t* offsets, U32* words) {
  const auto at = [&](int lane) { return reinterpret_cast<const __m128i_u*>(base + offsets[lane]); };
  U32 rows[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) rows[i] = lanes(_mm256_loadu2_m128i(at(i + 4), at(i)));
  transpose(rows, words);
}

[[gnu::always_inline]] inline void store_columns(std::byte* base, const int64_t* offsets, const U32* words) {
  const auto at = [&](int lane) { return reinterpret_cast<__m128i_u*>(base + offsets[lane]); };
  U32 rows[4];
  transpose(words, rows);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) _mm256_storeu2_m128i(at(i + 4), at(i), raw(rows[i]));
}

inline U32 settled(U32 value) {
  asm volatile("" : "+x"(value));
  return value;
}

inline U32 dot_pairs(U32 sum, U32 a, U32 b) { return sum + lanes(_mm256_madd_epi16(raw(a), raw(b))); }

// A partial sum is two int16 per lane. They may wrap on the way, as long as the end result fits: starting from the
// zero point's term lets a whole group of 4, 5 or 6-bit centred codes add up before widening.
template <int kBits, int kZero>
struct Dot {
  static constexpr int kLargestCode = kZero > 0 ? kZero : (1 << kBits) - 1;
  static constexpr int kMostQuads = INT16_MAX / (2 * kLargestCode * 127);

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
