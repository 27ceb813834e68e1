// Finds an octet's nearest entries where the errors of its weights interact: with the misses m = position - level, the
// distance is m' M m. Each lane has an octet of its own, and all have the same moments M.
#pragma once

#include "quantize/codebooks/codebook.hpp"

namespace nyb::NYB_TARGET {

struct OctetMoments {
  float of[8][8];
};

// What least_entry works out for each pattern.
struct PatternTerms {
  F32 own[2][kMostPatterns];  // as a front and as a back; halved, as all distances are there
  F32 pulls[kMostPatterns][4];
};

// Given a vector's signs, the distance of an entry with the levels g is g' Q g + 2 b' g, plus a constant. That has a
// part from the entry's front, a part from its back, and one product of the two.
template <int kSize>
[[gnu::noinline]] NYB_FUNCTION U32 least_entry(const Codebook& codebook, const F32 (&q)[8][8], const F32* b,
                                               PatternTerms& scratch) {
  constexpr int kHalf = kSize / 2;
  auto& own = scratch.own;
  auto& pulls = scratch.pulls;
  for (int pattern = 0; pattern < kMostPatterns; ++pattern) {
    const float* levels = codebook.levels_of(pattern);
    NYB_UNROLL
    for (int half = 0; half < 2; ++half) {
      F32 sum{};
      NYB_UNROLL
      for (int i = 0; i < kHalf; ++i) {
        const F32* row = q[half * kHalf + i] + half * kHalf;
        F32 slope = fma(row[i], splat(levels[i] / 2), b[half * kHalf + i]);
        NYB_UNROLL
        for (int j = 0; j < i; ++j) slope = fma(row[j], splat(levels[j]), slope);
        sum = fma(slope, splat(levels[i]), sum);
      }
      own[half][pattern] = sum;
    }
    NYB_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      F32 pull{};
      NYB_UNROLL
      for (int j = 0; j < kHalf; ++j) pull = fma(q[kHalf + i][j], splat(levels[j]), pull);
      pulls[pattern][i] = pull;
    }
  }

  F32 least = from_bits(splat(kInfinityBits));
  U32 best{};
  for (int entry = 0; entry < codebook.entries; ++entry) {
    const int front = codebook.pattern_of(entry, 0);
    const int back = codebook.pattern_of(entry, 1);
    F32 distance = own[0][front] + own[1][back];
    NYB_UNROLL
    for (int i = 0; i < kHalf; ++i) distance = fma(pulls[front][i], splat(codebook.levels_of(back)[i]), distance);
    best = distance < least ? splat(static_cast<uint32_t>(entry)) : best;
    least = min(distance, least);
  }
  return best;
}

// Gives each vector in turn the nearest of all entries, while the signs and the other vector stay as they are.
[[gnu::noinline]] NYB_FUNCTION inline Octet with_nearest_entries(const Codebook& codebook, const OctetMoments& moments,
                                                                 const F32* positions, Octet octet,
                                                                 PatternTerms& scratch) {
  const int size = codebook.shape.vector_size;
  U32 entries[2] = {octet.entry(0), octet.entry(1)};
  for (int first = 0; first < 8; first += size) {
    F32 misses[8];  // as they would be if this vector's g were 0
    F32 signs[8];
    codebook.decode(Octet::of(entries, octet.signs()), misses);
    for (int i = 0; i < 8; ++i) {
      const auto set = (octet.signs() >> i & 1U) != 0U;
      const F32 shift = set ? splat(codebook.shifts() ? codebook.shift() : 0.0F) : F32{};
      signs[i] = set ? splat(codebook.shifts() ? 1.0F : -1.0F) : splat(1.0F);
      misses[i] = positions[i] - (i / size == first / size ? shift : misses[i]);
    }
    F32 q[8][8];
    F32 b[8];
    for (int i = 0; i < size; ++i) {
      const float* row = moments.of[first + i];
      F32 sum{};
      for (int j = 0; j < 8; ++j) sum = fma(splat(row[j]), misses[j], sum);
      b[i] = -sum * signs[first + i];
      for (int j = 0; j <= i; ++j) q[i][j] = signs[first + i] * signs[first + j] * row[first + j];
    }
    entries[first / 4] = size == 8 ? least_entry<8>(codebook, q, b, scratch) : least_entry<4>(codebook, q, b, scratch);
  }
  return Octet::of(entries, octet.signs());
}

}  // namespace nyb::NYB_TARGET
