// The interface to a device that has memory of its own and runs queued work: any device but the CPU.
#pragma once

#include <functional>

#include "backends/device.hpp"
#include "backends/search_job.hpp"
#include "backends/trial.hpp"
#include "core/device_name.hpp"
#include "formats/affine/affine.hpp"
#include "formats/registry.hpp"

namespace nyb {

class DeviceMemory : public Storage {
 public:
  virtual std::byte* data() const = 0;
};

// A call that takes a stream, or threads that carry one, queues its work there and returns, unless it says that it
// waits. If that work finds something wrong in the data, the accelerator keeps the fault for synchronize().
class Accelerator : public Device {
 public:
  bool computes_on(const Format& format) const override { return is_decodable(format); }
  Tensor allocate_tensor(const TensorDesc& desc) const override {
    return Tensor::owning(desc, allocate(desc.bytes, std::nullopt));
  }
  void run(const Schedule& schedule, const OperandList& operands, std::byte* workspace,
           const Threads& threads) const final {
    schedule.run(operands, workspace, {.phase = 0, .index = 0, .count = 1, .stream = threads.stream()});
  }

  // With a stream, the memory is taken and given back in its order. Without one, freeing it waits for the device.
  virtual std::shared_ptr<DeviceMemory> allocate(int64_t bytes, std::optional<void*> stream) const = 0;
  // These two copy from and to the CPU's memory. They wait for the stream, and are never given 0 bytes.
  virtual void upload(const std::byte* from, std::span<std::byte> to, void* stream) const = 0;
  virtual void download(std::span<const std::byte> from, std::byte* to, void* stream) const = 0;
  // Waits for every stream, and throws the first fault that was kept.
  virtual void synchronize() const = 0;

  // Whether quantize(), which has only the fast method, can fill this target. If it cannot, the values are quantized
  // into rows here and then copied, or failing that on the CPU.
  virtual bool quantizes_into(const TensorDesc& target) const = 0;
  virtual void quantize(const Array& values, const Tensor& target, void* stream) const = 0;
  // Whether search() takes this format. If not, the CPU searches.
  virtual bool searches(const Format& /*format*/) const { return false; }
  // Waits for the stream. It gives false, and keeps no fault, if it meets a value or an entry of the factor that the
  // CPU would refuse. A stop leaves the target half done.
  virtual bool search(const SearchJob& /*job*/, void* /*stream*/) const { return false; }
  // Finds the least and the greatest value, and waits for the stream. Gives nothing if it leaves that to the CPU.
  virtual std::optional<KeyRange> range_of(const Array& /*values*/, void* /*stream*/) const { return std::nullopt; }

  // Lists trials that together reach every kernel that a schedule for `spec` may launch on `weights`, with any x.
  virtual std::vector<Trial> trials_for(const TensorDesc& weights, const MatmulSpec& spec) const = 0;
  // Lists the products that its schedule for an MLP is made of, so that they get their trials.
  virtual std::vector<MatmulSpec> products_of(const MlpSpec& /*spec*/) const { return {}; }
  // Calls work(stream) with a stream that is independent of the caller's. Work on it may allocate, copy and wait while
  // any other stream is being captured, and synchronize() does not report its faults.
  virtual void aside(const std::function<void(void* stream)>& work) const = 0;

 protected:
  ~Accelerator() = default;
};

}  // namespace nyb
