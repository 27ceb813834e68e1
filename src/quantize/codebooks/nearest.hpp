// Finds the entries and signs whose levels are nearest to an octet's positions, by weighted squared distance. Each lane
// has an octet of its own.
//
// Every entry is tried. A cost is an integer in the upper 18 bits of a word, whose lower 14 bits number the two
// patterns, so that a plain minimum finds both the least cost and whose it is.
#pragma once

#include "quantize/codebooks/codebook.hpp"

namespace nyb::NYB_TARGET {

// Where the count of negative weights must be even, a sign may have to be wrong. So a second table has the least costs
// with one wrong sign. Two wrong signs are never better than none.
template <int kCount, int kTables>
struct Costs {
  U32 of[kTables][kCount];
};

struct PatternCosts {
  Costs<kMostPatterns, 2> fronts;
  Costs<kMostPatterns + ScanPlan::kMostMerges, 2> backs;
};

template <int kCount, int kTables>
NYB_INLINE void join_costs(const Costs<kCount, kTables>& first, const Costs<kCount, kTables>& second, auto& both) {
  const Costs<kCount, kTables> low = first;
  for (int high = 0; high < kCount; ++high) {
    const U32 right = second.of[0][high];
    const U32 wrong = second.of[kTables - 1][high];
    NYB_UNROLL
    for (int i = 0; i < kCount; ++i) {
      both.of[0][high * kCount + i] = low.of[0][i] + right;
      if constexpr (kTables == 2) both.of[1][high * kCount + i] = smaller(low.of[1][i] + right, low.of[0][i] + wrong);
    }
  }
}

// Takes the costs of the digits of half a vector.
template <int kDigits, int kTables>
NYB_INLINE void price_patterns(const Costs<kDigits, kTables>* digits, auto& patterns) {
  if constexpr (kDigits == 3) {
    Costs<9, kTables> pairs[2];
    for (int i = 0; i < 2; ++i) join_costs(digits[2 * i], digits[2 * i + 1], pairs[i]);
    join_costs(pairs[0], pairs[1], patterns);
  } else {
    join_costs(digits[0], digits[1], patterns);
  }
}

// What each digit costs at each place in a vector, beyond what the nearest digit does.
template <int kSize, int kDigits, int kTables>
NYB_INLINE void price_digits(const Codebook& codebook, const F32* positions, const F32* weights, F32 unit,
                             Costs<kDigits, kTables>* costs) {
  F32 real[kSize][kTables][kDigits];
  NYB_UNROLL
  for (int i = 0; i < kSize; ++i) {
    F32 least = from_bits(splat(kInfinityBits));
    NYB_UNROLL
    for (int digit = 0; digit < kDigits; ++digit) {
      const F32 miss = positions[i] - codebook.level(digit);
      real[i][0][digit] = miss * miss;
      least = min(miss * miss, least);
      if constexpr (kTables == 2) real[i][1][digit] = fma(positions[i], splat(4 * codebook.level(digit)), miss * miss);
    }
    const F32 gain = weights[i] * unit;
    uint32_t step = i < kSize / 2 ? 128 : 1;
    for (int j = 0; j < i % (kSize / 2); ++j) step *= kDigits;
    NYB_UNROLL
    for (int j = 0; j < kTables * kDigits; ++j) {
      const F32 cost = min((real[i][j / kDigits][j % kDigits] - least) * gain, splat(32767.0F));
      costs[i].of[j / kDigits][j % kDigits] = truncate(cost) << 14 | step * (j % kDigits);
    }
  }
}

// Gives the least cost of an entry in each table.
template <int kSize, int kTables>
[[gnu::noinline]] NYB_FUNCTION Costs<1, kTables> scan(const Codebook& codebook, const F32* positions,
                                                      const F32* weights, F32 unit, PatternCosts& scratch) {
  constexpr int kDigits = kSize == 8 ? 3 : 8;
  Costs<kDigits, kTables> digits[kSize];
  price_digits<kSize>(codebook, positions, weights, unit, digits);
  auto& fronts = scratch.fronts;
  auto& backs = scratch.backs;
  price_patterns(digits, fronts);
  price_patterns(digits + kSize / 2, backs);

  const ScanPlan& plan = codebook.plan();
  const auto at = [](const U32* table, uint16_t offset) NYB_INLINE_LAMBDA {
    return *reinterpret_cast<const U32*>(reinterpret_cast<const std::byte*>(table) + offset);
  };
  for (int i = 0; i < plan.merge_count; ++i) {
    const ScanPlan::Merge merge = plan.merges[i];
    NYB_UNROLL
    for (int which = 0; which < kTables; ++which) {
      U32* table = backs.of[which];
      table[kMostPatterns + i] = smaller(at(table, merge.backs[0]), at(table, merge.backs[1]));
    }
  }
  U32 best[2] = {splat(~0U), splat(~0U)};
  for (int i = 0; i < plan.strip_count; ++i) {
    const ScanPlan::Strip& strip = plan.strips[i];
    const auto least_in = [&](const U32* table) NYB_INLINE_LAMBDA {
      return smaller(smaller(at(table, strip.backs[0]), at(table, strip.backs[1])),
                     smaller(at(table, strip.backs[2]), at(table, strip.backs[3])));
    };
    const U32 front = at(fronts.of[0], strip.front);
    const U32 back = least_in(backs.of[0]);
    best[0] = smaller(best[0], front + back);
    if constexpr (kTables == 2)
      best[1] = smaller(best[1], smaller(front + least_in(backs.of[1]), at(fronts.of[1], strip.front) + back));
  }
  Costs<1, kTables> result;
  for (int table = 0; table < kTables; ++table) result.of[table][0] = best[table];
  return result;
}

// What turns a weighted square into an integer cost. Some entry has the nearest digit at any one place, so the place
// with the highest costs can saturate, and a weight that far outweighs the others does not round theirs away.
NYB_INLINE F32 cost_unit(const Codebook& codebook, const F32* positions, const F32* weights) {
  const float middle = (codebook.level(0) + codebook.top_level()) / 2;
  const float reach = codebook.top_level() - middle;
  F32 highest{};
  F32 second{};
  for (int i = 0; i < 8; ++i) {
    // No digit costs more than 4 * reach times this beyond the nearest one.
    const F32 bound = weights[i] * (abs(positions[i] - middle) + reach / 4);
    second = max(min(bound, highest), second);
    highest = max(bound, highest);
  }
  return 2048 / reach / second;
}

// Negates the sign that costs least to have wrong, in the lanes where `odd` is 1.
NYB_INLINE Octet with_even_signs(const Codebook& codebook, Octet octet, U32 odd, const F32* sizes, const F32* weights) {
  F32 levels[8];
  codebook.decode(octet, levels);
  U32 least = splat(~0U);
  for (uint32_t i = 0; i < 8; ++i)
    least = smaller(least, (magnitude_bits(levels[i] * sizes[i] * weights[i]) & ~7U) | i);
  return {octet.bits ^ odd << 24 << (least & 7U)};
}

// The weights must be within 2^-24 to 1. Where the codebook shifts, `shift_signs` has the signs, each 0 or 0xff.
[[gnu::noinline]] NYB_FUNCTION inline Octet nearest_octet(const Codebook& codebook, const F32* positions,
                                                          const F32* weights, U32 shift_signs, PatternCosts& scratch) {
  F32 places[8];  // among the levels whose sign bits are clear
  U32 signs = codebook.shifts() ? shift_signs : U32{};
  for (int i = 0; i < 8; ++i) {
    const F32 position = clamp(positions[i], -0x1p16F, 0x1p16F);
    if (codebook.shifts()) {
      places[i] = shift_signs == 0U ? position : position - codebook.shift();
    } else {
      places[i] = abs(position);
      signs |= position < 0.0F ? splat(1U << i) : U32{};
    }
  }
  const F32 unit = cost_unit(codebook, places, weights);
  const bool whole = codebook.shape.vector_size == 8;
  U32 entries[2] = {};
  if (codebook.shape.signs != Signs::kEvenCount) {
    for (int i = 0; i < (whole ? 1 : 2); ++i) {
      const auto least = whole ? scan<8, 1>(codebook, places, weights, unit, scratch)
                               : scan<4, 1>(codebook, places + 4 * i, weights + 4 * i, unit, scratch);
      entries[i] = codebook.entry_of(least.of[0][0]);
    }
    return Octet::of(entries, signs);
  }

  const U32 odd = (with_even_parity(signs & 0x7fU) ^ signs) >> 7;
  const auto first = whole ? scan<8, 2>(codebook, places, weights, unit, scratch)
                           : scan<4, 2>(codebook, places, weights, unit, scratch);
  U32 wrong_in_first = odd;
  if (!whole) {
    const auto second = scan<4, 2>(codebook, places + 4, weights + 4, unit, scratch);
    wrong_in_first = first.of[1][0] + second.of[0][0] < first.of[0][0] + second.of[1][0] ? odd : U32{};
    entries[1] = codebook.entry_of(wrong_in_first == odd ? second.of[0][0] : second.of[1][0]);
  }
  entries[0] = codebook.entry_of(wrong_in_first == 0U ? first.of[0][0] : first.of[1][0]);
  return with_even_signs(codebook, Octet::of(entries, signs), odd, places, weights);
}

}  // namespace nyb::NYB_TARGET
