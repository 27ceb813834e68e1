#pragma once

#include "formats/affine_codec.hpp"

namespace nyb::NYB_TARGET {

// The rows layout of the affine formats. Each row is
//   its codes, in two's complement if signed  (at 4 bits, an even code is in bits 0-3 and a spare nibble is 0)
//   f32 scale, and f32 offset if asymmetric, for each group  (int4 and int8 only)
template <int kBits>
struct AffineRows : AdjacentLines<AffineRows<kBits>> {
  NYB_INLINE static std::byte* line_at(const Matrix& matrix, int64_t row, int64_t group) {
    return matrix.data + row * matrix.band_bytes + (matrix.k * kBits + 7) / 8 + group * 4 * matrix.coding.table_width;
  }

  static void get_codes(const Matrix& matrix, int64_t row, int64_t first, int64_t count, uint8_t* codes) {
    const uint8_t* stored = byte_at(matrix, row, first);
    const uint32_t flip = matrix.coding.flip * kEachByte;
    if constexpr (kBits >= 8) return copy_flipped(stored, count * kBits / 8, flip, codes);
    if (first % 2 == 1) {
      *codes++ = (*stored++ >> 4) ^ matrix.coding.flip;
      --count;
    }
    for_each_step((count + 1) / 2, kLanes, [&](int64_t i, int64_t lanes) NYB_INLINE_LAMBDA {
      uint8_t some[kLanes] = {};
      std::memcpy(some, stored + i, lanes);
      const U32 pair = load_bytes(some);
      store(codes + 2 * i, narrow(((pair | pair << 4) ^ flip) & 0x0f0fU));
    });
  }

  static void put_codes(const Matrix& matrix, int64_t row, int64_t first, int64_t count, const uint8_t* codes) {
    uint8_t* stored = byte_at(matrix, row, first);
    const uint32_t flip = matrix.coding.flip * kEachByte;
    if constexpr (kBits >= 8) return copy_flipped(codes, count * kBits / 8, flip, stored);
    for_each_step(count / 2, kLanes, [&](int64_t i, int64_t lanes) NYB_INLINE_LAMBDA {
      const U32 pair = (widen(load<U16>(codes + 2 * i)) ^ flip) & 0x0f0fU;
      uint8_t some[kLanes];
      store_low_bytes(some, pair | pair >> 4);
      std::memcpy(stored + i, some, lanes);
    });
    if (count % 2 == 1) stored[count / 2] = codes[count - 1] ^ matrix.coding.flip;
  }

 private:
  NYB_INLINE static uint8_t* byte_at(const Matrix& matrix, int64_t row, int64_t column) {
    return reinterpret_cast<uint8_t*>(matrix.data) + row * matrix.band_bytes + column * kBits / 8;
  }

  NYB_INLINE static void copy_flipped(const uint8_t* from, int64_t count, uint32_t flip, uint8_t* to) {
    for_each_step(count, sizeof(U32), [&](int64_t i, int64_t bytes) NYB_INLINE_LAMBDA {
      store_some(to + i, bytes, load_some<U32>(from + i, bytes) ^ flip);
    });
  }
};

}  // namespace nyb::NYB_TARGET
