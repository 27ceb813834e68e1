// The kernels of the affine formats, compiled once per instruction set.
#include "backends/cpu/affine_product.hpp"
#include "runtime/dispatch.hpp"

namespace nyb::NYB_TARGET {
namespace {

template <class Layout>
constexpr CodeAccess kAccess{Layout::get_codes, Layout::put_codes, Layout::get_lines, Layout::put_lines};

template <int kBits>
constexpr cpu::Kernels narrow_kernels() {
  cpu::Kernels kernels{
      .floats = {sizeof(FloatChunk), copy_activations, multiply_steps_by_floats<kBits>},
      .integers = {sizeof(StepActivations), quantize_steps<kBits>, multiply_steps<kBits>},
      .exact = {sizeof(StepActivations), copy_codes<kBits>, multiply_exactly<kBits>},
      .codec = kAffineCodec<kBits>,
  };
  kernels.codes[NYB_LAYOUT_ROWS] = kAccess<AffineRows<kBits>>;
  kernels.codes[NYB_LAYOUT_PACKED] = kAccess<AffinePanel<kBits>>;
  kernels.codes[NYB_LAYOUT_TILES] = kAccess<AffineTiles<kBits>>;
  return kernels;
}

void multiply_qint32(const Strip& strip) {
  multiply_decoded_rows(strip, [&](const std::byte* row, int64_t first, int count, float* values) {
    const Coding& coding = strip.matrix->coding;
    decode_affine<32>(coding, {coding.scale, 0}, reinterpret_cast<const uint8_t*>(row) + 4 * first, count, values);
  });
}

}  // namespace

template <>
const cpu::AffineKernels& exported() {
  static constexpr cpu::AffineKernels kKernels{
      narrow_kernels<4>(),
      narrow_kernels<8>(),
      {.floats = {sizeof(FloatChunk), copy_activations, multiply_qint32},
       .codes = {kAccess<AffineRows<32>>},
       .codec = kAffineCodec<32>},
  };
  return kKernels;
}

}  // namespace nyb::NYB_TARGET
