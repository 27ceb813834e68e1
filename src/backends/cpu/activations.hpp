// Activations as 8-bit codes, with one f32 scale for each block of the weights that they will meet.
#pragma once

#include "backends/cpu/kernels.hpp"
#include "formats/block.hpp"

namespace nyb::NYB_TARGET {

using cpu::kChunkDepth;

template <Geometry kGeometry>
using DotFor = Dot<kGeometry.entry_bits(), kGeometry.zero>;

template <Geometry kGeometry>
struct ActivationChunk {
  int8_t codes[kChunkDepth];  // -127 to 127
  float scales[kChunkDepth / kGeometry.size];
  // Each group's sum of codes, in the form that the kernel wants it.
  union {
    uint32_t starts[kChunkDepth / kGeometry.group_size()];  // with a zero: Dot::start
    int16_t sums[kChunkDepth / kGeometry.group_size()];     // with group offsets
    float float_sums[kChunkDepth / kGeometry.size];         // with one offset
  };
};

// Collects one group's codes and their sum.
template <Geometry kGeometry>
class GroupWriter {
 public:
  // The codes at `index` of the chunk. Gives them back as rounded.
  NYB_INLINE F32 add(F32 codes, int index, ActivationChunk<kGeometry>& chunk) {
    // Codes bound for a quad's front half add up in the low 16 bits, and those for its back half in the high.
    static constexpr uint32_t kShifts[16] = {0, 0, 16, 16, 0, 0, 16, 16, 0, 0, 16, 16, 0, 0, 16, 16};
    const U32 rounded = nearest_int(codes);
    store_bytes(chunk.codes + index, rounded);
    sums_ += rounded << load<U32>(kShifts + index % 16);
    return nearest(codes);
  }

  NYB_INLINE void finish(int group, ActivationChunk<kGeometry>& chunk) const {
    const uint32_t both = sum_of_lanes(sums_);
    const int front = static_cast<int16_t>(both);
    const int back = static_cast<int16_t>((both - front) >> 16);
    if constexpr (!kGeometry.has_offset()) {
      chunk.starts[group] = DotFor<kGeometry>::start(front, back);
    } else if constexpr (kGeometry.grouped()) {
      chunk.sums[group] = static_cast<int16_t>(front + back);
    } else {
      chunk.float_sums[group] = static_cast<float>(front + back);
    }
  }

 private:
  U32 sums_{};
};

// A second plane holds what rounding the first left over (at most half a step), in steps 254 times finer.
// A block with a NaN or an infinity gets a NaN for a scale. Its codes mean nothing, and its row's outputs are all NaN.
template <Geometry kGeometry, int kPlanes>
void quantize_planes(const float* x, int count, ActivationChunk<kGeometry>* planes) {
  constexpr float kFiner = 254;
  for (int block = 0; block < count / kGeometry.size; ++block) {
    U32 magnitudes{};
    for (int i = 0; i < kGeometry.size; i += kLanes) {
      magnitudes = larger(magnitudes, magnitude_bits(load<F32>(x + block * kGeometry.size + i)));
    }
    const uint32_t bits = max_of_lanes(magnitudes);
    const float largest = bits < kInfinityBits ? __builtin_bit_cast(float, bits) : __builtin_nanf("");
    const float boost = largest < 0x1p-64F ? 0x1p64F : 1.0F;  // or 127 / largest could overflow
    const float gain = largest == 0 ? 0 : 127 / (largest * boost);
    planes[0].scales[block] = largest / 127;
    if constexpr (kPlanes == 2) planes[1].scales[block] = largest / (127 * kFiner);

    for (int group = block * kGeometry.groups; group < (block + 1) * kGeometry.groups; ++group) {
      GroupWriter<kGeometry> writers[kPlanes];
      for (int i = group * kGeometry.group_size(); i < (group + 1) * kGeometry.group_size(); i += kLanes) {
        const F32 exact = load<F32>(x + i) * boost * gain;
        const F32 rounded = writers[0].add(exact, i, planes[0]);
        if constexpr (kPlanes == 2) writers[1].add((exact - rounded) * kFiner, i, planes[1]);
      }
      for (int plane = 0; plane < kPlanes; ++plane) writers[plane].finish(group, planes[plane]);
    }
  }
}

template <Geometry kGeometry>
void quantize_activations(const float* x, int count, int planes, std::byte* chunks) {
  const auto quantize = planes == 1 ? quantize_planes<kGeometry, 1> : quantize_planes<kGeometry, 2>;
  quantize(x, count, reinterpret_cast<ActivationChunk<kGeometry>*>(chunks));
}

}  // namespace nyb::NYB_TARGET
