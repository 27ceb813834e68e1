#include "ops/tensors.hpp"

#include <cmath>
#include <vector>

#include "backends/cpu/conversions.hpp"
#include "backends/cpu/layouts.hpp"
#include "formats/array_io.hpp"
#include "formats/registry.hpp"
#include "runtime/memory.hpp"

namespace nyb {
namespace {

// Names the value to blame in a block that could not be encoded: the first that is not finite, or else the largest.
[[noreturn]] void refuse_block(const Array& values, const Format& format, int64_t first) {
  std::vector<float> buffer(format.block_size);
  const std::span block(read_floats(values, {first, first + format.block_size}, buffer.data()), buffer.size());
  const auto worst = std::ranges::max_element(
      block, {}, [](float value) { return std::isfinite(value) ? std::abs(value) : INFINITY; });
  const std::string blame =
      join("the value at index ", values.shape().index_of(first + (worst - block.begin())), " is ", *worst);
  if (!std::isfinite(*worst)) fail(blame, "; weights must be finite");
  fail(blame, ", too large for ", format.name,
       format.is_quantized() ? ": its block's scale would pass 65504, the largest f16" : "");
}

}  // namespace

TensorDesc describe_tensor(const Format& format, nyb_layout layout, const Shape& shape) {
  if (shape.rank() < 1 || shape.rank() > NYB_MAX_TENSOR_RANK) {
    fail("shape ", shape, " has rank ", shape.rank(), "; a tensor's must be 1 to ", NYB_MAX_TENSOR_RANK);
  }
  const int64_t k = shape.columns();
  if (k % format.block_size != 0) {
    const std::string others = formats_that_fit(k);
    fail(format.name, " needs rows that are a multiple of ", format.block_size, " long, but shape ", shape,
         " has K = ", k, "; formats that fit: ", others, others.empty() ? "" : ", ", "f32, f16, bf16");
  }
  if (layout == NYB_LAYOUT_ROWS) {
    return {&format, layout, shape, checked_product(shape.elements() / format.block_size, format.block_bytes)};
  }
  if (layout != NYB_LAYOUT_PACKED) fail("unknown layout ", layout, "; the layouts are rows (0) and packed (1)");
  if (!format.is_quantized()) fail(format.name, " has no packed layout; it has rows");
  return {&format, layout, shape, cpu::packed_bytes(format, shape)};
}

Tensor allocate_tensor(const TensorDesc& desc) {
  auto buffer = std::make_shared<WeightBuffer>(desc.bytes);
  return {desc, buffer->data(), Access::kWritable, buffer};
}

Tensor wrap_tensor(const TensorDesc& desc, std::span<std::byte> memory, Access access) {
  if (memory.size() < static_cast<size_t>(desc.bytes)) {
    fail("the buffer has ", memory.size(), " bytes; ", desc, " takes ", desc.bytes);
  }
  if (memory.data() == nullptr && desc.bytes > 0) fail("the buffer for ", desc, " is NULL");
  return {desc, memory.data(), access};
}

void copy_tensor(const Tensor& source, const Tensor& target, const Threads& threads) {
  if (source.desc().format != target.desc().format || source.desc().shape != target.desc().shape) {
    fail("cannot copy ", source.desc(), " into ", target.desc(), "; the format and the shape must be the same");
  }
  if (source.data() == target.data() && source.desc() == target.desc()) return;
  target.memory("the target").require_apart_from(source.memory("the source"));
  cpu::copy(source, target, threads);
}

void quantize(const Array& values, const Tensor& target, nyb_method method, const Threads& threads) {
  if (method != NYB_METHOD_FAST) fail("unknown method ", method, "; the method is fast (0)");
  if (target.desc().layout != NYB_LAYOUT_ROWS) fail("cannot quantize into ", target.desc(), "; use rows, then pack");
  values.require_floats();
  values.require_shape(target.desc().shape);
  target.memory("the target").require_apart_from(values);
  if (const auto bad = cpu::quantize(values, target, threads)) refuse_block(values, *target.desc().format, *bad);
}

void dequantize(const Tensor& tensor, const Array& out, const Threads& threads) {
  out.require_floats();
  out.require_shape(tensor.desc().shape);
  out.require_distinct_elements();
  out.require_apart_from(tensor.memory("the tensor"));
  cpu::dequantize(tensor, out, threads);
}

double relative_error(const Tensor& tensor, const Array& values, const Threads& threads) {
  values.require_floats();
  values.require_shape(tensor.desc().shape);
  return cpu::relative_error(tensor, values, threads);
}

}  // namespace nyb
