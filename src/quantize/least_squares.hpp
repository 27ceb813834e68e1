// Finds the scale and offset with which one group's levels lie nearest to its values. Each lane has a group of its own.
#pragma once

#include "formats/blocks/coded_format.hpp"

namespace nyb::NYB_TARGET {

// The qparams of least error that each lane has been offered. An error of NaN is never the least.
struct BestQParams {
  LaneQParams qparams{};
  F32 error = from_bits(splat(kInfinityBits));

  NYB_INLINE void offer(LaneQParams other, F32 other_error) {
    const auto better = other_error < error;
    qparams = {better ? other.scale : qparams.scale, better ? other.offset : qparams.offset};
    error = better ? other_error : error;
  }
};

// The ends of a format's levels, and the offsets that it allows.
struct LevelRange {
  float low;
  float top;
  float top_gap;  // between the two highest levels
  bool has_offset;
  bool negative_offset = false;  // the offset cannot be above 0
};

// Every integer in the range is a level.
struct EvenRange : LevelRange {
  NYB_INLINE F32 nearest_to(F32 position) const { return nearest(clamp(position, low, top)); }
};

template <class Levels>
struct TableRange : LevelRange {
  NYB_INLINE F32 nearest_to(F32 position) const { return Levels::nearest_to(position).level; }
};

// A group's values, and how much the squared error of each counts.
struct Samples {
  const F32* values;
  const F32* weights;
  int64_t count;
};

// A GPU's compiler unrolls every loop whose count it knows, and would take minutes over the searches of all formats. So
// their long loops are either marked as rolled, or lie in functions like these two, which are not inlined.
[[gnu::noinline]] NYB_FUNCTION inline Extremes extremes_of(Samples group) {
  return extremes(group.values, group.count);
}

[[gnu::noinline]] NYB_FUNCTION inline F32 peak_of(Samples group) {
  return abs(signed_peak(group.values, static_cast<int>(group.count)));
}

// Turns importance into weights within 0 to 1, which are all 1 where it is all 0. Gives the greatest importance.
[[gnu::noinline]] NYB_FUNCTION inline F32 normalize(F32* weights, int64_t count) {
  F32 greatest{};
  for (int64_t i = 0; i < count; ++i) greatest = max(weights[i], greatest);
  for (int64_t i = 0; i < count; ++i) weights[i] = greatest > 0.0F ? weights[i] / greatest : splat(1.0F);
  return greatest;
}

// A search gives every value some weight, so that one of no importance is still kept near where that costs nothing.
NYB_INLINE F32 floored(F32 weight) { return max(weight, splat(0x1p-24F)); }

// A sum of `count` weighted squares that is below the result is smaller than `error`, however the two were rounded.
// Sums near the ends of f32 prove nothing, so for those the result is 0.
NYB_INLINE F32 surely_below(F32 error, int64_t count) {
  const F32 bound = error * (1 - static_cast<float>(count + 8) * 0x1p-23F);
  return error > 0x1p-100F ? (error < 0x1p120F ? bound : F32{}) : F32{};
}

template <class Levels>
[[gnu::noinline]] NYB_FUNCTION F32 error_with(Levels levels, Samples group, LaneQParams qparams) {
  const F32 inverse = reciprocal_or_zero(qparams.scale);
  F32 error{};
  for (int64_t i = 0; i < group.count; ++i) {
    const F32 height = group.values[i] - qparams.offset;
    const F32 miss = fma(levels.nearest_to(height * inverse), qparams.scale, -height);
    error = fma(miss * group.weights[i], miss, error);
  }
  return error;
}

// Calls visit(qparams) for about `trials` candidates, which put the group's extremes around the ends of the levels. One
// that puts an extreme beyond an end clips it for a finer scale. One that stops short has a coarser scale, but each
// candidate's levels fall differently on the values, and some fall well.
template <class Visit>
NYB_INLINE void for_each_candidate(const LevelRange& levels, Samples group, int trials, Visit visit) {
  const Extremes range = extremes_of(group);
  const F32 low = levels.negative_offset ? min(range.low, splat(0.0F)) : range.low;
  const F32 high = range.high;
  if (levels.has_offset) {
    const float span = levels.top - levels.low;
    const auto overhang = [&](float below, float above) NYB_INLINE_LAMBDA {
      const F32 scale = (high - low) / (span + below + above);
      visit(LaneQParams{scale, low - scale * (levels.low - below)});
    };
    const int per_side = static_cast<int>(__builtin_sqrtf(static_cast<float>(trials)));
    const float first = -0.35F - 0.035F * span;
    const float spacing = (0.9F - first) / static_cast<float>(per_side - 1);
    NYB_ROLLED
    for (int i = 0; i < per_side * per_side; ++i) {
      const int above = i / per_side;
      overhang(first + spacing * static_cast<float>(i % per_side), first + spacing * static_cast<float>(above));
    }
    NYB_ROLLED
    for (int i = 1; i <= 3; ++i) {  // these clip an extreme that has little importance
      const float far = 0.9F + 0.07F * span * static_cast<float>(i);
      overhang(far, 0), overhang(0, far), overhang(far, far);
    }
    return;
  }

  // The two ends of the levels differ, so the sign of the scale puts the peak around each of them in turn.
  const F32 peak = -low > high ? low : high;
  const float last = 1 + 1.2F * levels.top_gap / levels.top;
  const float spacing = (last - 0.76F) / static_cast<float>(trials - 1);
  NYB_ROLLED
  for (int i = 0; i < trials + 4; ++i) {
    const float reach =
        i < trials ? 0.76F + spacing * static_cast<float>(i) : last + 0.1F * static_cast<float>(i + 1 - trials);
    const F32 scale = peak / (reach * (i % 2 == 0 && i < trials ? levels.top : levels.low));
    visit(LaneQParams{levels.low == -levels.top ? abs(scale) : scale, F32{}});
  }
}

// Levels that reach no further than 2. Their best scale follows the mean magnitude rather than the peak.
template <class Levels>
struct FewRange : TableRange<Levels> {};

// The candidates lie closer together near the mean. The peak itself suits weights that have one magnitude.
template <class Levels, class Visit>
NYB_INLINE void for_each_candidate(const FewRange<Levels>& levels, Samples group, int /*trials*/, Visit visit) {
  constexpr int kSizes = 16;
  F32 sum{};
  NYB_ROLLED
  for (int64_t i = 0; i < group.count; ++i) sum += abs(group.values[i]);
  const F32 peak = peak_of(group);
  const F32 low = sum * (0.8F / static_cast<float>(group.count));
  const int signs = levels.low == -levels.top ? 1 : 2;
  NYB_ROLLED
  for (int i = 0; i < kSizes * signs; ++i) {
    const float place = static_cast<float>(i % kSizes) / kSizes;
    const F32 scale = i == 0 ? peak : fma(peak - low, splat(place * place), low);
    visit(LaneQParams{i < kSizes ? scale : -scale, F32{}});
  }
}

// The levels of a format that lists the scales to try for a peak, as Nvfp4Group does.
template <class Format>
struct ListingRange : TableRange<typename Format::Levels> {};

template <class Format, class Visit>
NYB_INLINE void for_each_candidate(const ListingRange<Format>& /*levels*/, Samples group, int /*trials*/, Visit visit) {
  Format::for_each_scale(peak_of(group), true, [&](F32 scale) { visit(LaneQParams{scale, F32{}}); });
}

// Qparams that least squares has fitted to a group. While no value changes its level, moving the scale by s and the
// offset by o adds this to the error:
//   stiffness * s^2 + weight * (s * mean_level + o)^2
struct GroupFit {
  LaneQParams qparams;
  F32 error;
  F32 stiffness;
  F32 weight;
  F32 mean_level;
};

// Lets a candidate choose each value's level, and then fits qparams to those levels by weighted least squares.
template <class Levels>
class LeastSquares {
 public:
  NYB_FUNCTION LeastSquares(Levels levels, Samples group) : levels_(levels), group_(group) {
    for (int64_t i = 0; i < group.count; ++i) {
      weight_ += group.weights[i];
      mean_ = fma(group.weights[i], group.values[i], mean_);
    }
    mean_ = levels.has_offset ? mean_ / weight_ : F32{};
    for (int64_t i = 0; i < group.count; ++i) {
      const F32 value = group.values[i] - mean_;
      spread_ = fma(group.weights[i] * value, value, spread_);
    }
  }

  // A value's position p is where it lies among the levels, q is its nearest level, and r = p - q. The sums are of r,
  // which is small: sums of q would lose the error of a fine format in rounding.
  [[gnu::noinline]] NYB_FUNCTION GroupFit refit(LaneQParams qparams) const {
    const F32 gain = reciprocal_or_zero(qparams.scale);
    const F32 shift = -qparams.offset * gain;
    F32 sum_r{};
    F32 sum_rr{};
    F32 sum_rv{};
    for (int64_t i = 0; i < group_.count; ++i) {
      const F32 position = fma(group_.values[i], gain, shift);
      const F32 r = position - levels_.nearest_to(position);
      const F32 weighted = r * group_.weights[i];
      sum_r += weighted;
      sum_rr = fma(weighted, r, sum_rr);
      sum_rv = fma(weighted, group_.values[i], sum_rv);
    }
    // These are the covariances among p, q and r.
    const F32 mean_r = levels_.has_offset ? sum_r / weight_ : F32{};
    const F32 rr = sum_rr - mean_r * sum_r;
    const F32 pr = (sum_rv - mean_ * sum_r) * gain;
    const F32 pp = spread_ * gain * gain;
    const F32 qr = pr - rr;
    const F32 qq = pp - pr - qr;
    const F32 stretch = qq > pp * 0.01F ? qr / qq : F32{};  // otherwise all values have about one level
    const F32 mean_level = fma(mean_, gain, shift) - mean_r;
    const F32 scale = fma(qparams.scale, stretch, qparams.scale);
    const F32 offset = mean_ - scale * mean_level;
    // With a scale of 0, every value decodes to the mean.
    const F32 error = gain == 0.0F ? spread_ : (rr - qr * stretch) * qparams.scale * qparams.scale;
    GroupFit fit{{scale, offset}, error, max(qq, F32{}), weight_, mean_level};
    if (levels_.negative_offset) {
      const auto rises = offset > 0.0F;
      fit.qparams = {rises ? qparams.scale : scale, rises ? min(qparams.offset, F32{}) : offset};
      fit.error = rises ? sum_rr * qparams.scale * qparams.scale + weight_ * max(qparams.offset, F32{}) * qparams.offset
                        : error;
    }
    return fit;
  }

 private:
  Levels levels_;
  Samples group_;
  F32 weight_{};
  F32 mean_{};
  F32 spread_{};
};

template <class Levels>
[[gnu::noinline]] NYB_FUNCTION GroupFit best_fit(Levels levels, Samples group, int trials) {
  const LeastSquares<Levels> squares(levels, group);
  BestQParams best;
  const auto offer = [&](LaneQParams candidate) NYB_INLINE_LAMBDA {
    const GroupFit fit = squares.refit(candidate);
    best.offer(fit.qparams, fit.error);
  };
  for_each_candidate(levels, group, trials, offer);
  offer(best.qparams);  // under the fitted qparams, some values are nearer to another level
  return squares.refit(best.qparams);
}

}  // namespace nyb::NYB_TARGET
