// The error feedback of quantize/feedback.hpp, an octet at a time. Once the earlier columns are fixed, an octet has
// targets at which its eight terms of the loss are 0. With L its triangle of F, missing them by m costs m' L' L m.
//
// A group tries several factors, and keeps the one whose whole sweep leaves the least loss. Those sweeps weigh each
// miss by the diagonal of L' L, which is four times as fast. A last one takes the nearest entries under all of it.
#pragma once

#include "quantize/codebooks/search.hpp"
#include "quantize/feedback.hpp"

namespace nyb::NYB_TARGET {

// One group of each lane's row, when its turn has come.
class GroupSweeps {
 public:
  struct Sweep {
    Octet octets[kMostGroupOctets];  // in the order of their turns
    F32 errors[8 * kMostGroupOctets];
    F32 factor;
    F32 loss;
  };

  NYB_FUNCTION GroupSweeps(const Codebook& codebook, Triangle triangle, const F32* values, const F32* carried,
                           const int64_t* order, F32 half, SearchScratch& scratch)
      : codebook_(codebook),
        triangle_(triangle),
        values_(values),
        carried_(carried),
        order_(order),
        scratch_(scratch),
        half_(half) {
    for (int octet = 0; octet < codebook.group_octets(); ++octet) find_moments(octet);
  }

  [[gnu::noinline]] NYB_FUNCTION Sweep best() const {
    const int size = codebook_.group_size();
    F32 targets[8 * kMostGroupOctets];
    F32 weights[8 * kMostGroupOctets];
    aim(triangle_, size, values_, carried_, weights, targets);
    weigh_by_diagonal(triangle_, size, weights);
    const F32 wanted = guess_scale(codebook_, {targets, weights, size}) * 1.05F;

    // Trying every factor lowers the loss of GPT-2's layers by a further 0.3%.
    const int trials = codebook_.shifts() ? 5 : 9;
    const auto reach = static_cast<float>(trials - 1);
    const F32 middle = codebook_.factor_near(wanted * reciprocal_or_zero(half_ * codebook_.shape.unit));
    const F32 lowest = clamp(middle - reach, 1, static_cast<float>(codebook_.shape.top_factor - 2 * (trials - 1)));
    Sweep best = sweep_with(lowest, U32{}, false);
    const int ways = codebook_.shape.signs == Signs::kByGroup ? 2 : 1;
    for (int i = 1; i < trials * ways; ++i) {
      const int steps = i / ways;
      keep_better(sweep_with(lowest + static_cast<float>(2 * steps), splat(i % ways == 0 ? 0U : 0xffU), false), best);
    }
    keep_better(sweep_with(best.factor, best.octets[0].signs(), true), best);
    return best;
  }

 private:
  // Where a column that has this turn in the group lies in its octet.
  NYB_FUNCTION int place_of(int turn) const { return static_cast<int>(order_[turn] % 8); }

  // Scales the moments so that the largest entry of the triangle counts as 1.
  NYB_FUNCTION void find_moments(int octet) {
    const Triangle own = triangle_.from(8 * octet);
    float largest = 0;
    for (int row = 0; row < 8; ++row) {
      for (int i = 0; i <= row; ++i) largest = larger(__builtin_fabsf(own.row(row)[i]), largest);
    }
    for (int i = 0; i < 8; ++i) {
      for (int j = 0; j < 8; ++j) {
        float sum = 0;
        for (int row = larger(i, j); row < 8; ++row) sum += own.row(row)[i] / largest * (own.row(row)[j] / largest);
        moments_[octet].of[place_of(8 * octet + i)][place_of(8 * octet + j)] = sum;
      }
    }
    for (int i = 0; i < 8; ++i) weights_[octet][i] = floored(splat(moments_[octet].of[i][i] / 8));
  }

  // `shift_signs` are for a codebook that shifts a whole group. With `exact`, all of the moments count.
  [[gnu::noinline]] NYB_FUNCTION Sweep sweep_with(F32 factor, U32 shift_signs, bool exact) const {
    const F32 scale = codebook_.scale_of(half_, factor);
    const F32 inverse = reciprocal_or_zero(scale);
    const bool both_ways = codebook_.shape.signs == Signs::kByVector;
    Sweep result{};
    result.factor = factor;
    for (int octet = 0, first = 0; octet < codebook_.group_octets(); ++octet, first += 8) {
      const Triangle own = triangle_.from(first);
      F32 carried[8];
      F32 errors[8];
      F32 targets[8];
      F32 positions[8];
      for (int j = 0; j < 8; ++j) carried[j] = carried_[first + j];
      carry(triangle_.row(first), triangle_.stride, 8, reinterpret_cast<const float*>(result.errors), kLanes, first,
            carried);
      aim(own, 8, values_ + first, carried, errors, targets);
      for (int j = 0; j < 8; ++j) positions[place_of(first + j)] = targets[j] * inverse;

      F32 least{};
      for (int way = 0; way < (both_ways ? 2 : 1); ++way) {
        const U32 signs = both_ways ? splat(0xffU * way) : shift_signs;
        Octet found = nearest_octet(codebook_, positions, weights_[octet], signs, scratch_.costs);
        if (exact) found = with_nearest_entries(codebook_, moments_[octet], positions, found, scratch_.terms);
        F32 levels[8];
        codebook_.decode(found, levels);
        const F32 loss = sweep(own, 8, values_ + first, carried, errors,
                               [&](int j, F32 /*target*/) { return levels[place_of(first + j)] * scale; });
        const auto better = (way == 0 ? splat(1.0F) : least - loss) > 0.0F;
        result.octets[octet].bits = better ? found.bits : result.octets[octet].bits;
        for (int j = 0; j < 8; ++j) result.errors[first + j] = better ? errors[j] : result.errors[first + j];
        least = better ? loss : least;
      }
      result.loss += least;
    }
    return result;
  }

  NYB_FUNCTION static void keep_better(const Sweep& other, Sweep& best) {
    const auto better = other.loss < best.loss;
    for (int i = 0; i < kMostGroupOctets; ++i)
      best.octets[i].bits = better ? other.octets[i].bits : best.octets[i].bits;
    for (int i = 0; i < 8 * kMostGroupOctets; ++i) best.errors[i] = better ? other.errors[i] : best.errors[i];
    best.factor = better ? other.factor : best.factor;
    best.loss = better ? other.loss : best.loss;
  }

  const Codebook& codebook_;
  Triangle triangle_;
  const F32* values_;
  const F32* carried_;
  const int64_t* order_;
  SearchScratch& scratch_;
  F32 half_;
  OctetMoments moments_[kMostGroupOctets];
  F32 weights_[kMostGroupOctets][8];
};

// The half has to be chosen before any group's turn, so it is the one that suits the targets as they then stand. They
// spread as the groups before them are stored, so it is raised a little.
[[gnu::noinline]] NYB_FUNCTION inline F32 half_for_feedback(const Codebook& codebook,
                                                            const FeedbackBlock<kCodebookBlockSize>& columns,
                                                            SearchScratch& scratch) {
  columns.aim_all(scratch.values, scratch.weights);
  const F32 half = CodebookSearch(codebook, scratch.values, scratch.weights, scratch).run(fast_effort(codebook)).half;
  return from_half(HalfScale::nearest_to(half * 1.03F));
}

// Gives the block that starts at `first` in the chunk, for the rows from `lane` on.
[[gnu::noinline]] NYB_FUNCTION inline OctetBlock feed_octets(const Codebook& codebook, const FeedbackChunk& job,
                                                             int first, int lane, SearchScratch& scratch) {
  FeedbackBlock<kCodebookBlockSize> columns(job, first, lane);
  OctetBlock block{};
  block.half = half_for_feedback(codebook, columns, scratch);
  const int size = codebook.group_size();
  columns.for_each_group<8 * kMostGroupOctets>(size, [&](Triangle triangle, const F32* values, const F32* carried,
                                                         const int64_t* order, F32* errors) {
    const GroupSweeps::Sweep best = GroupSweeps(codebook, triangle, values, carried, order, block.half, scratch).best();
    block.factors[order[0] % kCodebookBlockSize / size] = best.factor;
    for (int j = 0; j < size; j += 8) block.octets[order[j] % kCodebookBlockSize / 8] = best.octets[j / 8];
    for (int j = 0; j < size; ++j) errors[j] = best.errors[j];
  });
  return block;
}

}  // namespace nyb::NYB_TARGET
