// Chooses the scale and offset whose levels span the range of some values. Every back end uses this.
#pragma once

#include <bit>
#include <limits>

#include "formats/affine/affine.hpp"

namespace nyb {

// The f32 nearest to `scale`, unless that is a subnormal so much smaller that the extreme would be clipped.
constexpr float scale_reaching(double scale) {
  const auto nearest = static_cast<float>(scale);
  using Limits = std::numeric_limits<float>;
  return nearest < Limits::min() && nearest < scale ? nearest + Limits::denorm_min() : nearest;
}

// The least and the greatest of some values. One of the two is not finite if any value is not.
struct Bounds {
  float low;
  float high;

  static constexpr uint32_t kKeyOfZero = 0x80000000;

  static constexpr float value_of(uint32_t key) {
    return std::bit_cast<float>(key >= kKeyOfZero ? key - kKeyOfZero : ~key);
  }
  static constexpr Bounds of(KeyRange keys) { return {value_of(keys.low), value_of(keys.high)}; }

  // Larger values could overflow when they are decoded.
  constexpr bool are_small_enough() const { return low > -0x1p126F && high < 0x1p126F; }

  // The smallest scale with which the levels reach both bounds.
  constexpr QParams qparams(const Coding& coding) const {
    const double top = (1 << coding.bits) - 1;
    const auto zero = static_cast<float>(coding.zero);
    if (coding.table_width == 2) {
      const float scale = scale_reaching((high - low) / top);
      return {scale, low + zero * scale};
    }
    const double above = high > 0 ? high / (top - zero) : 0;
    const double below = -double{low} / zero;
    return {scale_reaching(below > above ? below : above), 0};
  }
};

}  // namespace nyb
