// Which code quantizes each kind of block format. Methods<Format> has these members, which work on a block in each
// lane:
//   kTooLargeBits   values from this magnitude on are refused
//   fit             `fast`; it gives false if some lane's scale or offset is too large for the format
//   improve         the search; it changes a lane only if `allowed` is not 0 there and the weighted error falls
//   feed            error feedback, for the block that starts at `first` in the chunk and the rows from `lane` on
// One that needs more memory than a task's stack has a member `scratch`, beside its `codebook`.
#pragma once

#include "formats/blocks/nvfp4.hpp"
#include "formats/blocks/ternary.hpp"
#include "quantize/codebooks/feedback.hpp"
#include "quantize/fit.hpp"
#include "quantize/search.hpp"

namespace nyb::NYB_TARGET {

template <class Format>
struct Methods {
  using Fields = typename Format::Fields;
  static constexpr uint32_t kTooLargeBits = Format::Scale::kTooLargeBits;

  NYB_INLINE static bool fit(const F32* values, Fields& fields) { return NYB_TARGET::fit<Format>(values, fields); }

  [[gnu::noinline]] NYB_FUNCTION static void improve(const F32* values, const F32* weights, F32 allowed,
                                                     Fields& fields) {
    StorableBlock<Format> block{fields};
    F32 scratch[Format::kGeometry.group_size()];
    search(block, values, weights, allowed, scratch);
    fields = block.fields;
  }

  [[gnu::noinline]] NYB_FUNCTION static Fields feed(const FeedbackChunk& job, int first, int lane) {
    StorableBlock<Format> block;
    FeedbackSearch<Format>::fit(job, first, lane, block);
    return block.fields;
  }
};

template <HasCodebook Format>
struct Methods<Format> {
  using Fields = typename Format::Fields;
  // Just beyond the largest weight that a block can hold. nvcc 13.0 crashes if the cast is given the product itself.
  static constexpr float kTooLarge =
      65536 * Format::kCodebook.unit * Format::kCodebook.top_factor * Format::kLevels.zero;
  static constexpr uint32_t kTooLargeBits = __builtin_bit_cast(uint32_t, float{kTooLarge});

  const Codebook& codebook;
  SearchScratch& scratch;

  NYB_FUNCTION bool fit(const F32* values, Fields& fields) const {
    fields = fit_octets(codebook, values, scratch).template fields<Format>();
    return true;
  }

  NYB_FUNCTION void improve(const F32* values, const F32* weights, F32 allowed, Fields& fields) const {
    OctetBlock block = OctetBlock::of<Format>(fields);
    improve_octets(codebook, values, weights, allowed, block, scratch);
    fields = block.fields<Format>();
  }

  NYB_FUNCTION Fields feed(const FeedbackChunk& job, int first, int lane) const {
    return feed_octets(codebook, job, first, lane, scratch).template fields<Format>();
  }
};

template <class Format>
constexpr int64_t kScratchBytes = HasCodebook<Format> ? sizeof(SearchScratch) : 0;

// The same weights as TQ2_0 has, stored more tightly.
template <>
struct Methods<Tq10> {
  static constexpr uint32_t kTooLargeBits = Methods<Tq20>::kTooLargeBits;

  NYB_FUNCTION static bool fit(const F32* values, Tq10::Fields& fields) {
    Tq20::Fields codes;
    const bool fits = Methods<Tq20>::fit(values, codes);
    fields = Tq10::of_codes(codes);
    return fits;
  }

  NYB_FUNCTION static void improve(const F32* values, const F32* weights, F32 allowed, Tq10::Fields& fields) {
    Tq20::Fields codes{{}, {}, {fields.halves[0]}};
    for (int quad = 0; quad < kTernaryGeometry.quads(); ++quad)
      codes.quads[quad] = decoder_of<Tq10>(fields).levels(0, quad);
    Methods<Tq20>::improve(values, weights, allowed, codes);
    fields = Tq10::of_codes(codes);
  }

  NYB_FUNCTION static Tq10::Fields feed(const FeedbackChunk& job, int first, int lane) {
    return Tq10::of_codes(Methods<Tq20>::feed(job, first, lane));
  }
};

// The groups share nothing, so each is quantized as a block of its own.
template <>
struct Methods<Nvfp4> {
  static constexpr int kSize = Nvfp4Group::kGeometry.size;
  static constexpr uint32_t kTooLargeBits = Nvfp4::Scale::kTooLargeBits;

  NYB_FUNCTION static bool fit(const F32* values, Nvfp4::Fields& fields) {
    return NYB_TARGET::fit<Nvfp4>(values, fields);
  }

  NYB_FUNCTION static void improve(const F32* values, const F32* weights, F32 allowed, Nvfp4::Fields& fields) {
    NYB_ROLLED
    for (int index = 0; index < Nvfp4::kGeometry.groups; ++index) {
      Nvfp4Group::Fields group = Nvfp4::group_of(fields, index);
      Methods<Nvfp4Group>::improve(values + index * kSize, weights + index * kSize, allowed, group);
      Nvfp4::set_group(fields, index, group);
    }
  }

  NYB_FUNCTION static Nvfp4::Fields feed(const FeedbackChunk& job, int first, int lane) {
    Nvfp4::Fields fields{};
    NYB_ROLLED
    for (int turn = first; turn < first + Nvfp4::kGeometry.size; turn += kSize) {
      const auto index = static_cast<int>(job.order[turn] % Nvfp4::kGeometry.size / kSize);
      Nvfp4::set_group(fields, index, Methods<Nvfp4Group>::feed(job, turn, lane));
    }
    return fields;
  }
};

// Quantizes a chunk with error feedback, for the rows from `lane` on.
template <class Format>
[[gnu::noinline]] NYB_FUNCTION void feed_blocks(const Methods<Format>& methods, const FeedbackChunk& job, int lane) {
  constexpr int kSize = Format::kGeometry.size;
  static_assert(kFeedbackColumns % kSize == 0);
  for (int first = 0; first < job.count; first += kSize) {
    Format::write(methods.feed(job, first, lane),
                  {job.blocks + job.order[first] / kSize * Format::kBytes, LaneOffsets(job.row_bytes, job.rows, lane)});
  }
}

template <class Format>
Methods<Format> methods_with([[maybe_unused]] std::byte* scratch) {
  if constexpr (HasCodebook<Format>) {
    return {Codebook::of<Format>(), *reinterpret_cast<SearchScratch*>(scratch)};
  } else {
    return {};
  }
}

}  // namespace nyb::NYB_TARGET
