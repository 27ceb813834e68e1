// A block as the searches see it. They find a real-valued scale and offset for each group, and this rounds those to
// what the block can store: one or two halves, and with several groups, the integer factors that multiply them.
#pragma once

#include <type_traits>

#include "quantize/least_squares.hpp"

namespace nyb::NYB_TARGET {

template <Coded Format>
class StorableBlock {
 public:
  using Levels = typename Format::Levels;
  static constexpr Geometry kGeometry = Format::kGeometry;
  static constexpr bool kOffset = kGeometry.has_offset();
  static constexpr int kGroups = kGeometry.groups;
  static constexpr bool kCoarseScale = Format::Scale::kCoarse;
  static constexpr bool kEvenLevels = Levels::kEven;

  typename Format::Fields fields{};

  static constexpr int group_size() { return kGeometry.group_size(); }

  // Formats with even levels all give one type, so that the search's loops are compiled once for them.
  static constexpr auto levels() {
    constexpr LevelRange kRange{Levels::kLow, Levels::kTop, Levels::kTopGap, kOffset, kOffset && kGroups > 1};
    if constexpr (kHasFewLevels<Format>) {
      return FewRange<Levels>{{kRange}};
    } else if constexpr (requires { Format::kListsScales; }) {
      return ListingRange<Format>{{kRange}};
    } else {
      return std::conditional_t<kEvenLevels, EvenRange, TableRange<Levels>>{kRange};
    }
  }

  NYB_INLINE LaneQParams qparams(int group) const { return qparams_of<kGeometry>(decoder_of<Format>(fields), group); }

  // Stores the nearest qparams that a group can have, and returns them. With several groups, the halves have been set
  // before. Qparams that can be stored stay as they are.
  [[gnu::noinline]] NYB_FUNCTION LaneQParams put(int group, LaneQParams wanted) {
    if constexpr (kGroups > 1) {
      fields.factors[group] = truncate(factor_near(wanted.scale, half(0)));
    } else {
      fields.halves[0] = Format::Scale::nearest_to(wanted.scale);
    }
    if constexpr (kOffset) {
      // The offset makes up for the rounding of the scale, so that the middle level stays where it was.
      const F32 offset = fma(wanted.scale - qparams(group).scale, splat(Levels::kTop / 2), wanted.offset);
      if constexpr (kGroups > 1) {
        fields.factors[kGroups + group] = truncate(factor_near(-offset, half(1)));
      } else {
        fields.halves[1] = HalfScale::nearest_to(offset);
      }
    }
    return qparams(group);
  }

  // Sets each of a group's codes to code_of(its column in the block).
  template <class CodeOf>
  NYB_INLINE void set_codes(int group, CodeOf code_of) {
    constexpr int kSize = group_size();
    NYB_ROLLED
    for (int i = 0; i < kSize; i += 4) fields.set_codes(group * kSize + i, 4, code_of);
  }

  // Gives each of a group's values its nearest code. `values` are the whole block's.
  NYB_INLINE void choose_codes(int group, const F32* values) {
    const LaneQParams stored = qparams(group);
    const F32 inverse = reciprocal_or_zero(stored.scale);
    set_codes(group, [&](int i) { return Levels::nearest_to((values[i] - stored.offset) * inverse).code; });
  }

  // The weighted squared error of the weights as they decode.
  [[gnu::noinline]] NYB_FUNCTION F32 error(const F32* values, const F32* weights) const {
    F32 sum{};
    constexpr int kPiece = smaller(group_size(), 32);
    NYB_ROLLED
    for (int first = 0; first < kGeometry.size; first += kPiece) {
      for_each_weight<kGeometry>(decoder_of<Format>(fields), first, kPiece, [&](int i, F32 decoded) {
        const F32 miss = decoded - values[i];
        sum = fma(miss * weights[i], miss, sum);
      });
    }
    return sum;
  }

  // Becomes `other` in the lanes where `chosen` is not 0.
  NYB_FUNCTION void take(const StorableBlock& other, U32 chosen) {
    const auto pick = [&](U32 own, U32 others) { return chosen == 0U ? own : others; };
    for (int i = 0; i < 2; ++i) fields.halves[i] = narrow(pick(widen(fields.halves[i]), widen(other.fields.halves[i])));
    for (int i = 0; i < kGeometry.factors(); ++i) fields.factors[i] = pick(fields.factors[i], other.fields.factors[i]);
    constexpr int kQuads = kGeometry.quads();
    NYB_ROLLED
    for (int i = 0; i < kQuads; ++i) fields.quads[i] = pick(fields.quads[i], other.fields.quads[i]);
  }

  // The rest is for a block with several groups.

  NYB_INLINE F32 half(int index) const { return from_half(fields.halves[index]); }

  // Sets the halves so that their integer multiples come near to the qparams that were fitted to the groups.
  [[gnu::noinline]] NYB_FUNCTION void choose_halves(const GroupFit* fits) {
    F32 wanted[kGroups];
    F32 stiffness[kGroups];
    NYB_ROLLED
    for (int group = 0; group < kGroups; ++group) {
      wanted[group] = fits[group].qparams.scale;
      stiffness[group] = fits[group].stiffness;
    }
    fields.halves[0] = best_half(wanted, stiffness);
    if constexpr (kOffset) {
      NYB_ROLLED
      for (int group = 0; group < kGroups; ++group) {
        const F32 moved = factor_near(wanted[group], half(0)) * half(0) - wanted[group];
        wanted[group] = max(moved * fits[group].mean_level - fits[group].qparams.offset, F32{});
        stiffness[group] = fits[group].weight;
      }
      fields.halves[1] = best_half(wanted, stiffness);
    }
  }

  // Keeps the factors and codes, and corrects the halves by least squares. Each weight is a + b, where a grows in
  // proportion to the first half, and b to the second.
  NYB_FUNCTION void refit_halves(const F32* values, const F32* weights) {
    F32 aa{};
    F32 ab{};
    F32 bb{};
    F32 a_miss{};
    F32 b_miss{};
    NYB_ROLLED
    for (int group = 0; group < kGroups; ++group) {
      const F32 b = qparams(group).offset;
      for_each_weight<kGeometry>(
          decoder_of<Format>(fields), group * group_size(), group_size(), [&](int i, F32 decoded) {
            const F32 weight = weights[i];
            const F32 a = decoded - b;
            const F32 miss = values[i] - decoded;
            aa = fma(weight * a, a, aa), ab = fma(weight * a, b, ab), bb = fma(weight * b, b, bb);
            a_miss = fma(weight * a, miss, a_miss), b_miss = fma(weight * b, miss, b_miss);
          });
    }
    const F32 b_per_a = ab * reciprocal_or_zero(bb);
    const F32 a_growth = clamp((a_miss - b_per_a * b_miss) * reciprocal_or_zero(aa - b_per_a * ab), -0.1F, 0.1F);
    const F32 b_growth = clamp((b_miss - a_growth * ab) * reciprocal_or_zero(bb), -0.1F, 0.1F);
    fields.halves[0] = HalfScale::nearest_to(half(0) * (a_growth + 1.0F));
    if constexpr (kOffset) fields.halves[1] = HalfScale::nearest_to(half(1) * (b_growth + 1.0F));
  }

 private:
  NYB_INLINE static F32 factor_near(F32 wanted, F32 half) {
    return nearest(clamp(wanted * reciprocal_or_zero(half), kLowFactor<kGeometry>, kTopFactor<kGeometry>));
  }

  // Tries halves that put the largest of `wanted` around the farthest factor.
  [[gnu::noinline]] NYB_FUNCTION static U16 best_half(const F32* wanted, const F32* stiffness) {
    constexpr int kTrials = 32;
    const F32 least = signed_peak(wanted, kGroups) / (kOffset ? kTopFactor<kGeometry> : kLowFactor<kGeometry>);
    // The first trial rounds away from 0, for values so small that the nearest half would clip them or vanish.
    const F32 outwards = least + from_bits((to_bits(least) & 0x80000000U) | to_bits(splat(0x1p-25F)));
    BestQParams best;
    NYB_ROLLED
    for (int i = -1; i < kTrials; ++i) {
      const F32 trial = i < 0 ? outwards : least / (1.03F - 0.2F / kTrials * static_cast<float>(i));
      const F32 half = from_half(HalfScale::nearest_to(trial));
      F32 sum{};
      NYB_ROLLED
      for (int group = 0; group < kGroups; ++group) {
        const F32 miss = fma(factor_near(wanted[group], half), half, -wanted[group]);
        sum = fma(miss * stiffness[group], miss, sum);
      }
      best.offer({half, F32{}}, sum);
    }
    return to_half(best.qparams.scale);
  }
};

}  // namespace nyb::NYB_TARGET
