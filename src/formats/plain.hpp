// The float types, as formats with one element to a block.
#pragma once

#include "nybble/nybble.h"
#include "simd/simd.hpp"

namespace nyb::NYB_TARGET {

struct Float32 {
  static constexpr nyb_format kId = NYB_F32;
  using Stored = F32;

  static F32 decode(F32 stored) { return stored; }
  static F32 encode(F32 value) { return value; }
};

struct Float16 {
  static constexpr nyb_format kId = NYB_F16;
  using Stored = U16;

  static F32 decode(U16 stored) { return from_half(stored); }
  static U16 encode(F32 value) { return to_half(value); }
};

struct BFloat16 {
  static constexpr nyb_format kId = NYB_BF16;
  using Stored = U16;

  static F32 decode(U16 stored) { return from_bits(widen(stored) << 16); }
  // Ties go to even. A NaN is not rounded, which could carry it into an infinity or a zero.
  static U16 encode(F32 value) {
    const U32 bits = to_bits(value);
    const U32 rounded = bits + 0x7fffU + (bits >> 16 & 1U);
    return narrow((magnitude_bits(value) > kInfinityBits ? bits | 0x400000U : rounded) >> 16);
  }
};

template <class Format>
concept PlainFormat = requires {
  typename Format::Stored;
};

template <PlainFormat Format>
constexpr int64_t kElementBytes = sizeof(typename Format::Stored) / kLanes;

template <PlainFormat Format>
void decode_plain(const std::byte* from, int64_t count, float* values) {
  using Stored = typename Format::Stored;
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
    store(values + i, Format::decode(load<Stored>(from + i * kElementBytes<Format>)));
  }
  if (whole == count) return;
  Stored tail{};
  std::memcpy(&tail, from + whole * kElementBytes<Format>, (count - whole) * kElementBytes<Format>);
  const F32 decoded = Format::decode(tail);
  std::memcpy(values + whole, &decoded, (count - whole) * sizeof(float));
}

// Writes every value, and tells whether all are finite as stored.
template <PlainFormat Format>
bool encode_plain(const float* values, int64_t count, std::byte* to) {
  U32 largest{};
  const auto encode = [&](F32 value) {
    const auto stored = Format::encode(value);
    largest = larger(largest, magnitude_bits(Format::decode(stored)));
    return stored;
  };
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) store(to + i * kElementBytes<Format>, encode(load<F32>(values + i)));
  if (whole < count) {
    F32 tail{};
    std::memcpy(&tail, values + whole, (count - whole) * sizeof(float));
    const auto stored = encode(tail);
    std::memcpy(to + whole * kElementBytes<Format>, &stored, (count - whole) * kElementBytes<Format>);
  }
  return max_of_lanes(largest) < kInfinityBits;
}

}  // namespace nyb::NYB_TARGET
