// Quantizes a row column by column, so that each column makes up for the errors before it. Each lane has a row of its
// own. On SmolLM2-135M at Q4_K_M this leaves 0.92 times the KL divergence of weighting by importance alone.
//
// With the errors e = value - stored, the loss is |F e|^2 for a lower triangular F. Its term j is
//   (F[j][j] * e[j] + the sum over i < j of F[j][i] * e[i])^2
// so once the earlier columns are fixed, column j has a target at which that term is 0, and takes the nearest level.
#pragma once

#include "quantize/quantizer.hpp"
#include "quantize/storable_block.hpp"

namespace nyb::NYB_TARGET {

// The part of F on its diagonal that belongs to some consecutive columns.
struct Triangle {
  const float* first;
  int64_t stride;

  NYB_INLINE const float* row(int64_t index) const { return first + index * stride; }
  NYB_INLINE Triangle from(int64_t index) const { return {row(index) + index, stride}; }
};

// A column's vectors are aligned. load() and store() do not say so, and a GPU would move each of their bytes by itself.
NYB_INLINE F32& vector_at(float* first) { return *reinterpret_cast<F32*>(first); }
NYB_INLINE F32 vector_at(const float* first) { return *reinterpret_cast<const F32*>(first); }

// Adds to each of `count` sums, a multiple of 8, the product of a row of F and `depth` errors, `gap` floats apart.
[[gnu::noinline]] NYB_FUNCTION inline void carry(const float* rows, int64_t stride, int count, const float* errors,
                                                 int gap, int64_t depth, F32* sums) {
  for (int first = 0; first < count; first += 8, rows += 8 * stride) {
    F32 tile[8];
    NYB_UNROLL
    for (int j = 0; j < 8; ++j) tile[j] = sums[first + j];
    for (int64_t i = 0; i < depth; ++i) {
      const F32 error = vector_at(errors + i * gap);
      NYB_UNROLL
      for (int j = 0; j < 8; ++j) tile[j] = fma(splat(rows[j * stride + i]), error, tile[j]);
    }
    NYB_UNROLL
    for (int j = 0; j < 8; ++j) sums[first + j] = tile[j];
  }
}

// Goes through `count` columns, given what earlier ones carry into them, and gives their loss. Each column is stored as
// round(its index, its target).
template <class Round>
NYB_INLINE F32 sweep(Triangle factor, int count, const F32* values, const F32* carried, F32* errors, Round round) {
  F32 loss{};
  NYB_ROLLED
  for (int j = 0; j < count; ++j) {
    const float* row = factor.row(j);
    F32 sums[2] = {carried[j], F32{}};  // two chains of additions halve the latency
    for (int i = 0; i + 1 < j; i += 2) {
      sums[0] = fma(splat(row[i]), errors[i], sums[0]);
      sums[1] = fma(splat(row[i + 1]), errors[i + 1], sums[1]);
    }
    const F32 sum = j % 2 == 0 ? sums[0] + sums[1] : fma(splat(row[j - 1]), errors[j - 1], sums[0] + sums[1]);
    errors[j] = values[j] - round(j, fma(sum, splat(1 / row[j]), values[j]));
    const F32 term = fma(splat(row[j]), errors[j], sum);
    loss = fma(term, term, loss);
  }
  return loss;
}

// Finds where the columns would be stored if they could take any value.
[[gnu::noinline]] NYB_FUNCTION inline void aim(Triangle factor, int count, const F32* values, const F32* carried,
                                               F32* errors, F32* targets) {
  sweep(factor, count, values, carried, errors, [&](int j, F32 target) { return targets[j] = target; });
}

// Finds which of the qparams that it is offered leave a group the least loss. A sweep waits for each column's level
// before it can go on, so kBatch of them run side by side.
template <class Levels, int kBatch>
class SweptTrials {
 public:
  // `count` is even, and `errors` has room for kBatch times as many.
  NYB_FUNCTION SweptTrials(Levels levels, Triangle factor, int count, const F32* values, const F32* carried,
                           F32* errors)
      : levels_(levels), factor_(factor), count_(count), values_(values), carried_(carried), errors_(errors) {}

  NYB_INLINE void offer(LaneQParams qparams) {
    waiting_[offered_++ % kBatch] = qparams;
    if (offered_ % kBatch == 0) sweep_waiting();
  }

  NYB_INLINE LaneQParams best() {
    NYB_ROLLED
    while (offered_ % kBatch != 0) offer(waiting_[0]);
    return best_.qparams;
  }

 private:
  // It takes two columns at a time, so that each error that is loaded serves twice.
  [[gnu::noinline]] NYB_FUNCTION void sweep_waiting() {
    F32 inverses[kBatch];
    F32 losses[kBatch];
    NYB_UNROLL
    for (int trial = 0; trial < kBatch; ++trial)
      inverses[trial] = reciprocal_or_zero(waiting_[trial].scale), losses[trial] = F32{};
    NYB_ROLLED
    for (int first = 0; first < count_; first += 2) {
      const float* rows[2] = {factor_.row(first), factor_.row(first + 1)};
      F32 sums[2][kBatch];
      NYB_UNROLL
      for (int i = 0; i < 2 * kBatch; ++i) sums[i / kBatch][i % kBatch] = carried_[first + i / kBatch];
      for (int i = 0; i < first; ++i) {
        NYB_UNROLL
        for (int trial = 0; trial < kBatch; ++trial) {
          const F32 error = errors_[i * kBatch + trial];
          sums[0][trial] = fma(splat(rows[0][i]), error, sums[0][trial]);
          sums[1][trial] = fma(splat(rows[1][i]), error, sums[1][trial]);
        }
      }
      NYB_UNROLL
      for (int j = 0; j < 2; ++j) {
        const F32 value = values_[first + j];
        const F32 own = splat(rows[j][first + j]);
        const F32 reciprocal = splat(1 / rows[j][first + j]);
        NYB_UNROLL
        for (int trial = 0; trial < kBatch; ++trial) {
          const F32 height = value - waiting_[trial].offset;
          const F32 level = levels_.nearest_to(fma(sums[j][trial], reciprocal, height) * inverses[trial]);
          const F32 error = errors_[(first + j) * kBatch + trial] = fma(-level, waiting_[trial].scale, height);
          if (j == 0) sums[1][trial] = fma(splat(rows[1][first]), error, sums[1][trial]);
          const F32 term = fma(own, error, sums[j][trial]);
          losses[trial] = fma(term, term, losses[trial]);
        }
      }
    }
    NYB_UNROLL
    for (int trial = 0; trial < kBatch; ++trial) best_.offer(waiting_[trial], losses[trial]);
  }

  LaneQParams waiting_[kBatch];
  BestQParams best_;
  Levels levels_;
  Triangle factor_;
  int count_;
  int offered_ = 0;
  const F32* values_;
  const F32* carried_;
  F32* errors_;
};

// Gives the weights that a search should give to the columns' errors, if it is to leave out how they interact.
[[gnu::noinline]] NYB_FUNCTION inline void weigh_by_diagonal(Triangle factor, int count, F32* weights) {
  for (int j = 0; j < count; ++j) weights[j] = splat(factor.row(j)[j]);
  normalize(weights, count);
  for (int j = 0; j < count; ++j) weights[j] = floored(weights[j] * weights[j]);
}

// The columns of the block that starts at `first` in the chunk, for the rows from `lane` on.
template <int kBlockSize>
class FeedbackBlock {
 public:
  NYB_FUNCTION FeedbackBlock(const FeedbackChunk& job, int first, int lane)
      : columns_(job.columns + first * job.width + lane),
        width_(job.width),
        order_(job.order + first),
        factor_(Triangle{job.triangle, job.triangle_stride}.from(first)) {
    NYB_ROLLED
    for (int j = 0; j < kBlockSize; ++j) {
      values_[j] = vector_at(columns_ + j * width_);
      carried_[j] = vector_at(job.carried + (first + j) * width_ + lane);
    }
    carry(factor_.first - first, factor_.stride, kBlockSize, job.columns + lane, width_, first, carried_);
  }

  // Gives the whole block's targets and weights, as they stand before any of it is stored.
  NYB_FUNCTION void aim_all(F32* targets, F32* weights) const {
    aim(factor_, kBlockSize, values_, carried_, weights, targets);
    weigh_by_diagonal(factor_, kBlockSize, weights);
  }

  // Calls settle(its triangle, values, carried, order, errors) for each group in turn, which fills in the errors.
  // Those have room for kRoom.
  template <int kRoom, class Settle>
  NYB_INLINE void for_each_group(int size, Settle settle) {
    NYB_ROLLED
    for (int done = 0; done < kBlockSize; done += size) {
      carry(factor_.row(done), factor_.stride, size, columns_, width_, done, carried_ + done);
      F32 errors[kRoom];
      settle(factor_.from(done), values_ + done, carried_ + done, order_ + done, errors);
      NYB_ROLLED
      for (int j = 0; j < size; ++j) vector_at(columns_ + (done + j) * width_) = errors[j];
    }
  }

 private:
  F32 values_[kBlockSize];
  F32 carried_[kBlockSize];
  float* columns_;
  int width_;
  const int64_t* order_;
  Triangle factor_;
};

// A group's qparams are chosen when its turn comes, by the loss that a whole sweep with them leaves. The trials go
// from coarse to fine.
template <Coded Format>
class FeedbackSearch {
 public:
  using Storable = StorableBlock<Format>;

  // Fills the block that starts at `first` in the chunk, for the rows from `lane` on.
  NYB_FUNCTION static void fit(const FeedbackChunk& job, int first, int lane, Storable& block) {
    FeedbackBlock<kBlockSize> columns(job, first, lane);
    if constexpr (Storable::kGroups > 1) choose_halves(columns, block);
    columns.template for_each_group<kBatch * kSize>(kSize, [&](auto... group) { settle(group..., block); });
  }

 private:
  static constexpr int kBlockSize = Format::kGeometry.size;
  static constexpr int kSize = Storable::group_size();
  // These spread over all likely qparams. Fine levels need more, since their loss changes faster with the scale.
  static constexpr int kTrials = Storable::kCoarseScale ? 4 : Storable::kOffset ? 49 : Format::kCodeBits < 6 ? 27 : 59;
  // The errors of many sweeps of a large group would not fit on the stack.
  static constexpr int kBatch = kSize <= 32 ? 4 : kSize <= 64 ? 2 : 1;

  NYB_FUNCTION static void choose_halves(const FeedbackBlock<kBlockSize>& columns, Storable& block) {
    F32 weights[kBlockSize];
    F32 targets[kBlockSize];
    columns.aim_all(targets, weights);
    GroupFit fits[Storable::kGroups];
    NYB_ROLLED
    for (int group = 0; group < Storable::kGroups; ++group) {
      fits[group] = best_fit(block.levels(), {targets + group * kSize, weights + group * kSize, kSize}, 25);
    }
    block.choose_halves(fits);
  }

  NYB_FUNCTION static LaneQParams choose_qparams(Triangle factor, const F32* values, const F32* carried, int group,
                                                 F32* errors, Storable& block) {
    F32 targets[kSize];
    aim(factor, kSize, values, carried, errors, targets);
    SweptTrials<decltype(Storable::levels()), kBatch> trials(block.levels(), factor, kSize, values, carried, errors);
    const auto offer = [&](LaneQParams qparams) { trials.offer(block.put(group, qparams)); };
    for_each_candidate(block.levels(), {targets, nullptr, kSize}, kTrials, offer);
    // A group can be so small that all those scales round to 0, so the finest one is tried too.
    if constexpr (Storable::kGroups > 1) offer({block.half(0), F32{}});
    if constexpr (!Storable::kCoarseScale) {
      NYB_ROLLED
      for (int round = 1; round <= 2; ++round)
        offer_around(trials.best(), 0.15F / static_cast<float>(round), block, offer);
    }
    return trials.best();
  }

  // Offers four neighbours, which move the outermost levels by up to `reach` of the gap between two levels, or by the
  // least that the block can store.
  template <class Offer>
  NYB_INLINE static void offer_around(LaneQParams best, float reach, const Storable& block, Offer offer) {
    constexpr float kTop = Format::Levels::kTop;
    F32 turn = abs(best.scale) * (reach * (Storable::kOffset ? 2 : Format::Levels::kTopGap / 2) / kTop);
    F32 shift = best.scale * (0.6F * reach);
    if constexpr (Storable::kGroups > 1) turn = max(turn, abs(block.half(0))), shift = max(shift, block.half(1));
    NYB_ROLLED
    for (int i = 0; i < 4; ++i) {
      const float way = i % 2 == 0 ? -1 : 1;
      if constexpr (Storable::kOffset) {
        offer(i < 2 ? LaneQParams{best.scale + turn * way, best.offset - turn * (way * kTop / 2)}
                    : LaneQParams{best.scale, best.offset + shift * way});
      } else {
        offer({best.scale + turn * (i < 2 ? way : 2 * way), F32{}});
      }
    }
  }

  NYB_FUNCTION static void settle(Triangle factor, const F32* values, const F32* carried, const int64_t* order,
                                  F32* errors, Storable& block) {
    const auto group = static_cast<int>(order[0] % kBlockSize / kSize);
    const LaneQParams qparams = block.put(group, choose_qparams(factor, values, carried, group, errors, block));
    const F32 inverse = reciprocal_or_zero(qparams.scale);
    U32 codes[kSize]{};
    sweep(factor, kSize, values, carried, errors, [&](int j, F32 target) {
      const CodedLevel chosen = Format::Levels::nearest_to((target - qparams.offset) * inverse);
      codes[order[j] % kSize] = chosen.code;
      return chosen.level * qparams.scale + qparams.offset;
    });
    block.set_codes(group, [&](int i) { return codes[i % kSize]; });
  }
};

}  // namespace nyb::NYB_TARGET
