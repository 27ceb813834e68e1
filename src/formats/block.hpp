// The form that all block formats share once their bits are taken apart.
//
// A format is a struct with kId, kBytes, kGeometry and three functions, each working on one block per lane:
//   read(StoredBlocks, Block&)     takes the stored bytes apart
//   write(Block, StoredBlocks)     is its exact inverse
//   fit(const F32* values, Block&) chooses scales and codes
// Quantizing, dequantizing, packing and the products are all built from these.
#pragma once

#include "simd/simd.hpp"

namespace nyb::NYB_TARGET {

// What a block's codes mean. With one group, a weight is
//   scale * (code - zero) + offset
// and with several, it is
//   (scale * group_scale) * (code - zero) - offset * group_offset.
// A format has a zero or an offset, never both. Group scales are signed where there is a zero.
struct Geometry {
  int size;  // weights in a block
  int code_bits;
  int zero = 0;
  int groups = 1;
  int group_scale_bits = 0;

  constexpr bool has_offset() const { return zero == 0; }
  constexpr bool grouped() const { return groups > 1; }
  constexpr int group_size() const { return size / groups; }
  constexpr int quads() const { return size / 4; }
  // How many group scales and group offsets a block has.
  constexpr int factors() const { return grouped() ? groups * (has_offset() ? 2 : 1) : 0; }
};

// One block per lane.
template <Geometry kGeometry>
struct Block {
  U32 quads[kGeometry.quads()];                 // the unsigned codes, in order
  U32 factors[larger(kGeometry.factors(), 1)];  // the group scales, then the group offsets
  U16 halves[2];                                // the scale and the offset, as f16

  NYB_INLINE U32 quad(int index) const { return quads[index]; }
  NYB_INLINE U32 factor(int index) const { return factors[index]; }
  NYB_INLINE U16 half(int index) const { return halves[index]; }

  // Sets `count` codes from `first` on, each to code_of(its index).
  template <class CodeOf>
  NYB_INLINE void set_codes(int first, int count, CodeOf code_of) {
    for (int i = first; i < first + count; i += 4) {
      const U32 codes[4] = {code_of(i), code_of(i + 1), code_of(i + 2), code_of(i + 3)};
      quads[i / 4] = join_bytes(codes);
    }
  }
};

// The two's complement value of a field of kBits.
template <int kBits>
NYB_INLINE U32 sign_extend(U32 field) {
  constexpr uint32_t kSign = 1U << (kBits - 1);
  return (field ^ kSign) - kSign;
}

// Calls emit(index, four weights) for `count` weights from `first` on, both multiples of the group size. Products are
// exact in f32, and are taken in the order that gives a zero the same sign as ggml does.
template <Geometry kGeometry, class Emit>
NYB_INLINE void decode_weights(const Block<kGeometry>& block, int first, int count, Emit emit) {
  constexpr int kGroupSize = kGeometry.group_size();
  for (int group = first / kGroupSize; group < (first + count) / kGroupSize; ++group) {
    F32 scale = from_half(block.halves[0]);
    F32 offset{};
    if constexpr (kGeometry.grouped()) scale *= to_float(block.factors[group]);
    if constexpr (kGeometry.has_offset()) offset = from_half(block.halves[1]);
    if constexpr (kGeometry.has_offset() && kGeometry.grouped()) {
      offset = -(offset * to_float(block.factors[kGeometry.groups + group]));
    }
    for (int index = group * kGroupSize; index < (group + 1) * kGroupSize; index += 4) {
      F32 weights[4];
      NYB_UNROLL
      for (int i = 0; i < 4; ++i) {
        weights[i] = to_float(byte_of(block.quads[index / 4], i) - uint32_t{kGeometry.zero}) * scale;
        if constexpr (kGeometry.has_offset()) weights[i] += offset;
      }
      emit(index, weights);
    }
  }
}

// The first of the values of greatest magnitude; +0 if all are zero.
NYB_INLINE F32 signed_peak(const F32* values, int count) {
  F32 peak{};
  F32 largest{};
  for (int i = 0; i < count; ++i) {
    peak = abs(values[i]) > largest ? values[i] : peak;
    largest = max(abs(values[i]), largest);
  }
  return peak;
}

struct Extremes {
  F32 low;
  F32 high;
};

// Each is the first on a tie, which decides the sign of a zero.
NYB_INLINE Extremes extremes(const F32* values, int count) {
  Extremes result{values[0], values[0]};
  for (int i = 1; i < count; ++i) result = {min(values[i], result.low), max(values[i], result.high)};
  return result;
}

}  // namespace nyb::NYB_TARGET
