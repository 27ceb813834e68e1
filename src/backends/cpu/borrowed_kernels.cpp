// Fills the place of an instruction set that a build leaves out (see cmake/ChosenKernels.cmake), so that the library
// links. runtime/isa.cpp never chooses it.
#include "backends/cpu/exports.hpp"
#include "formats/codec.hpp"
#include "quantize/quantizer.hpp"
#include "runtime/dispatch.hpp"

namespace nyb::NYB_TARGET {

template <class Table>
const Table& exported() {
  return NYB_LENDER::exported<Table>();
}

template const Codecs& exported();
template const Quantizers& exported();
template const cpu::AffineFunctions& exported();
template const cpu::BlockFunctions& exported();
template const cpu::Probes& exported();
template const cpu::UnaryFunctions& exported();

}  // namespace nyb::NYB_TARGET
