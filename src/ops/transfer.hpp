// Moving arrays and tensors between the CPU and a device, for any device.
#pragma once

#include <deque>
#include <vector>

#include "backends/device.hpp"
#include "runtime/threads.hpp"

namespace nyb {

// One of the two is on the CPU. Waits for the device.
void transfer_array(const Array& source, const Array& target, const Threads& threads);

// Between tensors that fit, of which at least one is on a device.
void copy_with_device(const Tensor& source, const Tensor& target, const Threads& threads);

// False, with nothing done, where the target's device leaves it to the CPU.
bool quantize_on_device(const Array& values, const Tensor& target, const Threads& threads);

// The tensor itself, or a copy on the CPU in the rows layout.
Tensor on_cpu(const Tensor& tensor, const Threads& threads);

// The array itself, or a copy on the CPU.
class ArrayOnCpu {
 public:
  ArrayOnCpu(const Array& array, const Threads& threads);

  const Array& get() const { return array_; }

 private:
  std::vector<std::byte> bytes_;
  Array array_;
};

// A tensor on the CPU for work that only the CPU does: `target` itself, or one for deliver() to copy into it.
Tensor cpu_stand_in(const Tensor& target);
void deliver(const Tensor& stand_in, const Tensor& target, const Threads& threads);

// Gives one operation on a device its operands there, whether they start on it or on the CPU.
class Staging {
 public:
  Staging(nyb_device device, const Threads& threads) : id_(device), device_(device_of(device)), threads_(threads) {}

  const Device& device() const { return device_; }
  // Memory that lasts for the operation.
  std::byte* scratch(int64_t bytes);

  Array input(const Array& array);
  const Tensor& input(const Tensor& tensor);
  // From the CPU, in the layout and storage that `placed` gives it.
  const Tensor& input(const Tensor& tensor, const TensorDesc& placed);
  // `kept` is for an operation that leaves some of it as it was.
  Array output(const Array& array, bool kept = false);

  // If anything came from the CPU, waits for the device and brings the outputs back.
  void finish();
  // The same, but it waits for the stream alone, and so reports no fault.
  void fetch_outputs();

 private:
  Array place_for(const Array& array);

  nyb_device id_;
  const Device& device_;
  const Threads& threads_;
  bool waits_ = false;
  std::vector<std::shared_ptr<DeviceMemory>> memory_;
  std::deque<Tensor> tensors_;
  std::vector<std::pair<Array, Array>> outputs_;  // on the device, and the caller's
};

// The operands of a product or a gather on the weights' device. `keep_out` is as for Staging::output.
class StagedOperands final : public OperandList {
 public:
  StagedOperands(const OperandList& given, bool keep_out, Staging& staging);

  int64_t size() const override { return std::ssize(all_); }
  Operands at(int64_t index) const override { return all_[index]; }

 private:
  std::vector<Operands> all_;
};

}  // namespace nyb
