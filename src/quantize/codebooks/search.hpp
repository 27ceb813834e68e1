// The search for a block of a codebook format, with one block in each lane:
// 1. Each group tries scales around a guess. The entries that a trial finds have an error that is a parabola in the
//    scale, so two sums tell how well they would do with any other scale.
// 2. The half is the one whose odd multiples leave the least error, when each group takes its best trial for it.
// 3. Each group makes one more trial, with the scale that it can store, and the half is fitted by least squares.
// `fast` is the same search with fewer trials.
#pragma once

#include "quantize/codebooks/moments.hpp"
#include "quantize/codebooks/nearest.hpp"
#include "quantize/least_squares.hpp"

namespace nyb::NYB_TARGET {

struct Effort {
  int trials;    // in stage 1
  float spread;  // how far the outermost lie from the guess, as a share of it; a single one lies above
  bool again;    // whether to make the trial of stage 3
};

// Fine levels and small groups gain most from further trials. A codebook that shifts is the largest, and is scanned
// twice in a trial. These keep both methods together four times as fast as ggml's quantizer; ten trials would lower the
// error of normal weights by 2% at most.
NYB_FUNCTION inline Effort fast_effort(const Codebook& codebook) {
  if (codebook.shape.vector_size == 4) return {3, 0.11F, codebook.shape.signs == Signs::kEvenCount};
  return codebook.shifts() || codebook.group_size() == 32 ? Effort{1, 0, false} : Effort{2, 0.12F, false};
}

// This search starts from the result of the other.
NYB_FUNCTION inline Effort best_effort(const Codebook& codebook) {
  if (codebook.shape.vector_size == 4) return {3, 0.19F, true};
  return codebook.shifts() ? Effort{1, 0.12F, false} : Effort{2, 0.22F, codebook.shape.signs == Signs::kEvenCount};
}

// A scale that is about right for a group. The sum of cubes over that of squares is 1.6 deviations for normal values,
// and rises to the peak where one value stands out. The numbers left the least error on normal and GPT-2's weights.
[[gnu::noinline]] NYB_FUNCTION inline F32 guess_scale(const Codebook& codebook, Samples group) {
  F32 squares{};
  F32 cubes{};
  F32 peak{};
  for (int64_t i = 0; i < group.count; ++i) {
    const F32 size = abs(group.values[i]);
    const F32 square = group.weights[i] * size * size;
    squares += square;
    cubes = fma(square, size, cubes);
    peak = max(size, peak);
  }
  const bool fine = codebook.shape.vector_size == 4;
  const float reach = fine ? 1.8F : codebook.shifts() ? 0.95F : 1.2F;
  return min(cubes * reciprocal_or_zero(squares) * reach, fine ? peak : peak * 0.9F) / codebook.top_level();
}

// The octets of a group, or of part of one. With a scale s their error, less that of all zeros, is
//   s * (s * squares - 2 * products)
struct GroupTrial {
  Octet octets[kMostGroupOctets];
  F32 squares;
  F32 products;

  NYB_INLINE F32 error_with(F32 scale) const { return scale * fma(scale, squares, -2.0F * products); }
  NYB_INLINE F32 best_scale() const { return products * reciprocal_or_zero(squares); }

  // Becomes `other` in the lanes where `gain` is above 0.
  NYB_INLINE void take(const GroupTrial& other, F32 gain) {
    for (int i = 0; i < kMostGroupOctets; ++i) octets[i].bits = gain > 0.0F ? other.octets[i].bits : octets[i].bits;
    squares = gain > 0.0F ? other.squares : squares;
    products = gain > 0.0F ? other.products : products;
  }
};

// A thread's memory for a search. With the widest vectors it is more than a task may take from the stack.
struct SearchScratch {
  static constexpr int kMostTrials = 5;

  PatternCosts costs;
  PatternTerms terms;
  GroupTrial trials[kMostGroups][kMostTrials];
  // These two are for a caller that has to work out what it searches for.
  F32 values[kCodebookBlockSize];
  F32 weights[kCodebookBlockSize];
};

class CodebookSearch {
 public:
  // The weights must be within 2^-24 to 1.
  NYB_FUNCTION CodebookSearch(const Codebook& codebook, const F32* values, const F32* weights, SearchScratch& scratch)
      : codebook_(codebook),
        values_(values),
        weights_(weights),
        costs_(scratch.costs),
        trials_(scratch.trials),
        octets_(codebook.group_octets()) {}

  // Counts the octets of an earlier search as a trial.
  NYB_FUNCTION void start_from(const OctetBlock& block) {
    add_trials([&](int group) { return measure(group * octets_, octets_, block.octets + group * octets_); });
  }

  [[gnu::noinline]] NYB_FUNCTION OctetBlock run(Effort effort) {
    const int size = 8 * octets_;
    F32 guesses[kMostGroups];
    for (int group = 0; group < groups(); ++group)
      guesses[group] = guess_scale(codebook_, {values_ + group * size, weights_ + group * size, size});
    for (int i = 0; i < effort.trials; ++i) {
      const float place = 1 - static_cast<float>(2 * i) / static_cast<float>(larger(effort.trials - 1, 1));
      add_trials([&](int group) { return try_scale(group, guesses[group] * (1 + effort.spread * place)); });
    }
    const OctetBlock block = settle(choose_half());
    if (!effort.again) return block;
    add_trials([&](int group) { return try_scale(group, codebook_.scale_of(block.half, block.factors[group])); });
    return settle(block.half);
  }

 private:
  static constexpr int kMostTrials = SearchScratch::kMostTrials;

  NYB_FUNCTION int groups() const { return codebook_.shape.groups; }

  template <class TrialOf>
  NYB_INLINE void add_trials(TrialOf trial_of) {
    for (int group = 0; group < groups(); ++group) trials_[group][count_] = trial_of(group);
    ++count_;
  }

  // These two take `count` of the block's octets from `first` on.
  [[gnu::noinline]] NYB_FUNCTION GroupTrial measure(int first, int count, const Octet* octets) const {
    GroupTrial trial{};
    for (int octet = 0; octet < count; ++octet) {
      F32 levels[8];
      codebook_.decode(trial.octets[octet] = octets[octet], levels);
      for (int i = 0, column = 8 * (first + octet); i < 8; ++i, ++column) {
        trial.squares = fma(weights_[column] * levels[i], levels[i], trial.squares);
        trial.products = fma(weights_[column] * levels[i], values_[column], trial.products);
      }
    }
    return trial;
  }

  [[gnu::noinline]] NYB_FUNCTION GroupTrial try_octets(int first, int count, F32 scale, U32 shift_signs) const {
    const F32 inverse = reciprocal_or_zero(scale);
    Octet octets[kMostGroupOctets];
    for (int octet = 0; octet < count; ++octet) {
      const int column = 8 * (first + octet);
      F32 positions[8];
      for (int i = 0; i < 8; ++i) positions[i] = values_[column + i] * inverse;
      octets[octet] = nearest_octet(codebook_, positions, weights_ + column, shift_signs, costs_);
    }
    return measure(first, count, octets);
  }

  // Where the codebook shifts, the octets that share a sign try it both ways.
  [[gnu::noinline]] NYB_FUNCTION GroupTrial try_scale(int group, F32 scale) const {
    if (!codebook_.shifts()) return try_octets(group * octets_, octets_, scale, U32{});
    const int sharing = codebook_.shape.signs == Signs::kByGroup ? octets_ : 1;
    GroupTrial whole{};
    for (int first = 0; first < octets_; first += sharing) {
      GroupTrial best = try_octets(group * octets_ + first, sharing, scale, U32{});
      const GroupTrial shifted = try_octets(group * octets_ + first, sharing, scale, splat(0xffU));
      best.take(shifted, best.error_with(scale) - shifted.error_with(scale));
      for (int i = 0; i < sharing; ++i) whole.octets[first + i] = best.octets[i];
      whole.squares += best.squares;
      whole.products += best.products;
    }
    return whole;
  }

  // Tries halves that put the largest scale around the top factor.
  [[gnu::noinline]] NYB_FUNCTION F32 choose_half() const {
    F32 wanted[kMostGroups][kMostTrials];
    F32 largest{};
    for (int group = 0; group < groups(); ++group) {
      BestQParams best;
      for (int i = 0; i < count_; ++i) {
        wanted[group][i] = trials_[group][i].best_scale();
        best.offer({wanted[group][i], F32{}}, trials_[group][i].error_with(wanted[group][i]));
      }
      largest = max(best.qparams.scale, largest);
    }
    const F32 usual = largest / codebook_.top_scale();
    BestQParams best{{}, F32{}};  // a half of 0 gives all zeros
    for (int trial = -1; trial < 10; ++trial) {
      // The first trial rounds up, for values so small that the nearest half would clip them or vanish.
      const F32 half =
          storable_half(trial < 0 ? usual + 0x1p-25F : usual * (0.86F + 0.03F * static_cast<float>(trial)));
      const F32 step = half * codebook_.shape.unit;
      const F32 inverse = reciprocal_or_zero(step);
      F32 sum{};
      for (int group = 0; group < groups(); ++group) {
        F32 least = from_bits(splat(kInfinityBits));
        for (int i = 0; i < count_; ++i)
          least = min(trials_[group][i].error_with(step * codebook_.factor_near(wanted[group][i] * inverse)), least);
        sum += least;
      }
      best.offer({half, F32{}}, sum);
    }
    return best.qparams.scale;
  }

  // Gives each group its best trial and factor for this half, and then fits the half to those by least squares.
  [[gnu::noinline]] NYB_FUNCTION OctetBlock settle(F32 half) const {
    const F32 step = half * codebook_.shape.unit;
    const F32 inverse = reciprocal_or_zero(step);
    OctetBlock block{};
    GroupTrial whole{};
    for (int group = 0; group < groups(); ++group) {
      GroupTrial best = trials_[group][0];
      F32 factor = codebook_.factor_near(best.best_scale() * inverse);
      for (int i = 1; i < count_; ++i) {
        const GroupTrial& trial = trials_[group][i];
        const F32 other = codebook_.factor_near(trial.best_scale() * inverse);
        const F32 gain = best.error_with(step * factor) - trial.error_with(step * other);
        best.take(trial, gain);
        factor = gain > 0.0F ? other : factor;
      }
      for (int i = 0; i < octets_; ++i) block.octets[group * octets_ + i] = best.octets[i];
      block.factors[group] = factor;
      whole.squares = fma(factor * factor, best.squares, whole.squares);
      whole.products = fma(factor, best.products, whole.products);
    }
    block.half = storable_half(max(whole.best_scale(), F32{}) / codebook_.shape.unit);
    return block;
  }

  NYB_INLINE static F32 storable_half(F32 real) { return from_half(HalfScale::nearest_to(real)); }

  const Codebook& codebook_;
  const F32* values_;
  const F32* weights_;
  PatternCosts& costs_;
  GroupTrial (&trials_)[kMostGroups][kMostTrials];
  int octets_;     // in a group
  int count_ = 0;  // of each group's trials
};

[[gnu::noinline]] NYB_FUNCTION inline OctetBlock fit_octets(const Codebook& codebook, const F32* values,
                                                            SearchScratch& scratch) {
  for (F32& weight : scratch.weights) weight = splat(1.0F);
  return CodebookSearch(codebook, values, scratch.weights, scratch).run(fast_effort(codebook));
}

// The weighted squared error of the weights as they decode.
[[gnu::noinline]] NYB_FUNCTION inline F32 error_of(const Codebook& codebook, const OctetBlock& block, const F32* values,
                                                   const F32* weights) {
  F32 sum{};
  for (int octet = 0; octet < kBlockOctets; ++octet) {
    const F32 scale = codebook.scale_of(block.half, block.factors[octet / codebook.group_octets()]);
    F32 levels[8];
    codebook.decode(block.octets[octet], levels);
    for (int i = 0; i < 8; ++i) {
      const F32 miss = levels[i] * scale - values[8 * octet + i];
      sum = fma(miss * weights[8 * octet + i], miss, sum);
    }
  }
  return sum;
}

// Changes `block` only in the lanes where `allowed` is not 0 and the error of its decoded weights falls.
[[gnu::noinline]] NYB_FUNCTION inline void improve_octets(const Codebook& codebook, const F32* values,
                                                          const F32* weights, F32 allowed, OctetBlock& block,
                                                          SearchScratch& scratch) {
  for (int i = 0; i < kCodebookBlockSize; ++i) scratch.weights[i] = floored(weights[i]);
  CodebookSearch search(codebook, values, scratch.weights, scratch);
  search.start_from(block);
  const OctetBlock found = search.run(best_effort(codebook));
  const F32 bound = surely_below(error_of(codebook, block, values, weights), kCodebookBlockSize);
  const auto better = error_of(codebook, found, values, weights) < (allowed == 0.0F ? F32{} : bound);
  for (int i = 0; i < kBlockOctets; ++i) block.octets[i].bits = better ? found.octets[i].bits : block.octets[i].bits;
  for (int i = 0; i < kMostGroups; ++i) block.factors[i] = better ? found.factors[i] : block.factors[i];
  block.half = better ? found.half : block.half;
}

}  // namespace nyb::NYB_TARGET
