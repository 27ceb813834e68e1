// The search for the least weighted squared error, for blocks and for the groups of int4 and int8 alike:
// 1. Each group gets the best of many scales and offsets, each refitted by least squares.
// 2. With several groups, the block's halves are chosen so that their multiples come near to those.
// 3. Each group tries the qparams around its own that can be stored, and its values take their nearest codes.
// 4. With several groups, the halves are fitted to the factors and codes so chosen, and 3 runs again.
#pragma once

#include "quantize/least_squares.hpp"

namespace nyb::NYB_TARGET {

// Stage 3. `Storable` is a StorableBlock or a StorableGroup.
template <class Storable>
NYB_FUNCTION void store_best_near(Storable& block, int group, LaneQParams fitted, Samples samples) {
  BestQParams best{fitted};
  const auto offer = [&](LaneQParams wanted) {
    const LaneQParams stored = block.put(group, wanted);
    best.offer(stored, error_with(block.levels(), samples, stored));
  };
  if constexpr (Storable::kCoarseScale) {
    for_each_candidate(block.levels(), samples, 4, offer);
  } else if constexpr (Storable::kGroups > 1) {
    const F32 offset_unit = Storable::kOffset ? block.half(1) : F32{};
    const float middle = Storable::kOffset ? block.levels().top / 2 : 0;
    constexpr int kShifts = Storable::kOffset ? 1 : 0;
    NYB_ROLLED
    for (int turns = -1; turns <= 1; ++turns) {
      const F32 turn = block.half(0) * static_cast<float>(turns);
      NYB_ROLLED
      for (int shifts = -kShifts; shifts <= kShifts; ++shifts) {
        offer({fitted.scale + turn, fitted.offset - turn * middle + offset_unit * static_cast<float>(shifts)});
      }
    }
  }
  block.put(group, best.qparams);
}

// Changes `block` only in the lanes where `allowed` is not 0 and the error of its decoded weights falls. `scratch` has
// room for a group.
template <class Storable>
NYB_FUNCTION void search(Storable& block, const F32* values, const F32* weights, F32 allowed, F32* scratch) {
  constexpr int kGroups = Storable::kGroups;
  const int trials = block.levels().has_offset ? 64 : Storable::kEvenLevels ? 40 : 32;
  const int64_t size = block.group_size();
  const auto samples_of = [&](int group) {
    NYB_ROLLED
    for (int64_t i = 0; i < size; ++i) scratch[i] = floored(weights[group * size + i]);
    return Samples{values + group * size, scratch, size};
  };

  Storable trial = block;
  GroupFit fits[kGroups]{};
  if constexpr (!Storable::kCoarseScale) {
    NYB_ROLLED
    for (int group = 0; group < kGroups; ++group) fits[group] = best_fit(block.levels(), samples_of(group), trials);
  }
  if constexpr (kGroups > 1) trial.choose_halves(fits);

  F32 bound = allowed == 0.0F ? F32{} : surely_below(block.error(values, weights), kGroups * size);
  NYB_ROLLED
  for (int round = 0; round < (kGroups > 1 ? 3 : 1); ++round) {
    if constexpr (kGroups > 1) {
      if (round > 0) trial.refit_halves(values, weights);
    }
    NYB_ROLLED
    for (int group = 0; group < kGroups; ++group) {
      store_best_near(trial, group, round == 0 ? fits[group].qparams : trial.qparams(group), samples_of(group));
      trial.choose_codes(group, values);
    }
    const F32 error = trial.error(values, weights);
    block.take(trial, error < bound ? splat(1U) : U32{});
    bound = min(error, bound);
  }
}

}  // namespace nyb::NYB_TARGET
