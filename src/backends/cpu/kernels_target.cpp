// Every format's kernels, compiled once per instruction set.
#include "backends/cpu/float_product.hpp"
#include "backends/cpu/integer_product.hpp"
#include "formats/list.hpp"

namespace nyb::NYB_TARGET {
namespace {

template <class Format>
struct KernelsOf {
  static constexpr Geometry kGeometry = Format::kGeometry;
  static constexpr cpu::Kernels kValue{
      .floats = {sizeof(FloatChunk), copy_activations, multiply_floats<Format>},
      .integers = {sizeof(ActivationChunk<kGeometry>), quantize_activations<kGeometry>, multiply_integers<Format>},
      .panel_block_bytes = PanelLayout<kGeometry>::kBytes,
      .pack = pack_panel<Format>,
      .unpack = unpack_row<Format>,
  };
};

template <PlainFormat Format>
struct KernelsOf<Format> {
  static constexpr cpu::Kernels kValue{
      {sizeof(FloatChunk), copy_activations, multiply_plain<Format>}, {}, 0, nullptr, nullptr};
};

}  // namespace

const cpu::Kernels* find_kernels(nyb_format id) { return AllFormats::find<cpu::Kernels, KernelsOf>(id); }

}  // namespace nyb::NYB_TARGET
