// Moves arrays and tensors from one device to another.
#pragma once

#include "backends/device_list.hpp"
#include "ops/describe.hpp"

namespace nyb {

// These two copy an array to and from an accelerator, and wait for the stream. An upload's target must be dense.
void upload(const Array& source, const Array& target, void* stream);
void download(const Array& source, const Array& target, void* stream);
// Checks and does the work of nyb_array_transfer, which waits for the whole device.
void transfer_array(const Array& source, const Array& target, const Threads& threads);

// Copies between tensors that differ at most in their layouts, devices and storage.
void copy_anywhere(const Tensor& source, const Tensor& target, const Threads& threads);
// Does the same between the CPU and an accelerator, but waits only for the stream, and so reports no fault.
void cross_on_stream(const Tensor& source, const Tensor& target, const Threads& threads);

// These give the tensor itself if it is contiguous in this layout. Otherwise the first gives room for it in that layout
// on the same device, and the second gives a copy there.
Tensor room_in_layout(const Tensor& tensor, nyb_layout layout, const Threads& threads);
Tensor in_layout(const Tensor& tensor, nyb_layout layout, const Threads& threads);

// Work that only the CPU can do (some searches, take, join and the exchanges with other programs' forms) reads its
// inputs through on_cpu() and ArrayOnCpu, and writes its result through fill_on_cpu(). What is on the CPU is used in
// place, and a tensor on an accelerator has a stand-in in the rows layout.
Tensor on_cpu(const Tensor& tensor, const Threads& threads);

class ArrayOnCpu {
 public:
  ArrayOnCpu(const Array& array, const Threads& threads);

  const Array& get() const { return array_; }

 private:
  std::vector<std::byte> bytes_;
  Array array_;
};

template <class Fill>
void fill_on_cpu(const Tensor& target, const Threads& threads, Fill fill) {
  if (target.device() == NYB_CPU) return fill(target);
  const Tensor stand_in = allocate_tensor(described_as(target.desc(), NYB_LAYOUT_ROWS, NYB_CPU));
  fill(stand_in);
  copy_anywhere(stand_in, target, threads);
}

}  // namespace nyb
