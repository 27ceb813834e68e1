#include "ops/transfer.hpp"

#include <cstring>

#include "backends/cpu/copy.hpp"
#include "core/device_name.hpp"
#include "ops/tensors.hpp"

namespace nyb {
namespace {

// On the CPU, at any strides.
void copy_elements(const Array& source, const Array& target) {
  const int64_t bytes = source.type().block_bytes;
  const int64_t columns = source.shape().columns();
  const int64_t from_stride = source.column_stride_bytes();
  const int64_t to_stride = target.column_stride_bytes();
  for (int64_t first = 0; first < source.shape().elements(); first += columns) {
    const std::byte* from = source.at(first);
    std::byte* to = target.at(first);
    const int64_t run = from_stride == bytes && to_stride == bytes ? columns : 1;
    for (int64_t i = 0; i < columns; i += run) std::memcpy(to + i * to_stride, from + i * from_stride, run * bytes);
  }
}

// The target is dense.
void upload(const Array& source, const Array& target, void* stream) {
  std::vector<std::byte> dense(source.is_dense() ? 0 : source.dense_bytes());
  if (!source.is_dense()) copy_elements(source, source.dense_at(dense.data(), NYB_CPU));
  device_of(target.device())
      .transfer(target.at(0), source.is_dense() ? source.at(0) : dense.data(), source.dense_bytes(), stream);
}

void download(const Array& source, const Array& target, void* stream) {
  const Device& device = device_of(source.device());
  if (source.is_dense() && target.is_dense())
    return device.transfer(target.at(0), source.at(0), source.dense_bytes(), stream);
  const Range span = source.span();
  const int64_t before = reinterpret_cast<intptr_t>(source.at(0)) - span.begin;
  std::vector<std::byte> whole(span.size());
  device.transfer(whole.data(), source.at(0) - before, span.size(), stream);
  copy_elements(source.moved_to(whole.data() + before, NYB_CPU), target);
}

TensorDesc rows_on(nyb_device device, const TensorDesc& desc) {
  return describe_tensor(*desc.format, NYB_LAYOUT_ROWS, desc.shape, desc.scaling, device);
}

bool is_plain_rows(const Tensor& tensor) {
  return tensor.desc().layout == NYB_LAYOUT_ROWS && tensor.strided() == nullptr;
}

// Within one device, or on the CPU.
void convert(const Tensor& source, const Tensor& target, const Threads& threads) {
  if (source.device() == NYB_CPU) return cpu::copy(source, target, threads);
  device_of(source.device()).copy(source, target, threads.stream());
}

}  // namespace

void transfer_array(const Array& source, const Array& target, const Threads& threads) {
  if ((source.device() == NYB_CPU) == (target.device() == NYB_CPU)) {
    fail("the source is on ", DeviceName{source.device()}, " and the target on ", DeviceName{target.device()},
         "; exactly one must be on the CPU");
  }
  target.require_type(source.type().id);
  target.require_shape(source.shape());
  target.require_distinct_elements();
  if (target.device() == NYB_CPU) {
    device_of(source.device()).synchronize();
    return download(source, target, threads.stream());
  }
  if (!target.is_dense()) fail("the target is on ", DeviceName{target.device()}, ", where it must be contiguous");
  upload(source, target, threads.stream());
}

void copy_with_device(const Tensor& source, const Tensor& target, const Threads& threads) {
  if (source.device() == target.device()) return convert(source, target, threads);
  if (source.device() != NYB_CPU && target.device() != NYB_CPU) {
    // A stream belongs to one device.
    const Threads team = threads.with_stream(nullptr);
    return copy_with_device(on_cpu(source, team), target, team);
  }
  const Device& device = device_of(source.device() == NYB_CPU ? target.device() : source.device());
  device.synchronize();
  const Tensor from = rows_beside(source, threads);
  const Tensor to = rows_beside(target, threads);
  if (!is_plain_rows(source)) convert(source, from, threads);
  device.transfer(to.writable_data(), from.data(), from.desc().bytes, threads.stream());
  source.evict(0, source.desc().bytes);
  if (!is_plain_rows(target)) convert(to, target, threads);
  device.synchronize();
}

Tensor on_cpu(const Tensor& tensor, const Threads& threads) {
  Tensor copy = cpu_stand_in(tensor);
  if (tensor.device() != NYB_CPU) copy_with_device(tensor, copy, threads);
  return copy;
}

Tensor rows_beside(const Tensor& tensor, const Threads& threads) {
  if (is_plain_rows(tensor)) return tensor;
  const TensorDesc desc = rows_on(tensor.device(), tensor.desc());
  if (desc.device == NYB_CPU) return allocate_tensor(desc);
  const auto memory = device_of(desc.device).allocate(desc.bytes, threads.stream());
  return {desc, memory->data(), Access::kWritable, memory};
}

Tensor cpu_stand_in(const Tensor& target) {
  return target.device() == NYB_CPU ? target : allocate_tensor(rows_on(NYB_CPU, target.desc()));
}

void deliver(const Tensor& stand_in, const Tensor& target, const Threads& threads) {
  if (target.device() != NYB_CPU) copy_with_device(stand_in, target, threads);
}

std::byte* Staging::scratch(int64_t bytes) {
  return bytes == 0 ? nullptr : memory_.emplace_back(device_.allocate(bytes, threads_.stream()))->data();
}

Array Staging::place_for(const Array& array) {
  if (array.device() != NYB_CPU) array.require_on(id_);
  if (array.device() == id_) return array;
  waits_ = true;
  return array.dense_at(scratch(array.dense_bytes()), id_);
}

Array Staging::input(const Array& array) {
  const Array placed = place_for(array);
  if (array.device() == NYB_CPU) upload(array, placed, threads_.stream());
  return placed;
}

const Tensor& Staging::input(const Tensor& tensor) {
  if (tensor.device() == id_) return tensor;
  const Tensor rows = rows_beside(tensor, threads_);
  if (!is_plain_rows(tensor)) convert(tensor, rows, threads_);
  return tensors_.emplace_back(rows_on(id_, tensor.desc()), input(rows.memory("x")).at(0), Access::kReadOnly);
}

Array Staging::output(const Array& array, bool kept) {
  const Array placed = kept ? input(array) : place_for(array);
  if (array.device() == NYB_CPU) outputs_.emplace_back(placed, array);
  return placed;
}

void Staging::finish() {
  if (waits_) device_.synchronize();
  for (const auto& [placed, given] : outputs_) download(placed, given, threads_.stream());
}

}  // namespace nyb
