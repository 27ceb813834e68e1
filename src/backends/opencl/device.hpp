// An OpenCL device behind the back ends' interface: its memory, its limits, and what it leaves to the CPU.
#pragma once

#include <unistd.h>

#include "backends/opencl/operations.hpp"

namespace nyb::opencl {

class OpenClDevice final : public Device {
 public:
  // With no context, it makes its own at its first use.
  OpenClDevice(nyb_device number, cl_device_id id, cl_context context) : number_(number), id_(id), given_(context) {}

  bool is_for(cl_context context, cl_device_id id) const { return given_ == context && id_ == id; }
  std::shared_ptr<DeviceMemory> adopt(cl_mem memory, cl_mem table) const;

  bool has_layout(const Format& format, nyb_layout layout) const override;
  std::shared_ptr<DeviceMemory> allocate(int64_t bytes, std::optional<void*> stream) const override;
  std::shared_ptr<DeviceMemory> allocate_for(const TensorDesc& desc) const override;
  void upload(const std::byte* from, std::span<std::byte> to, void* stream) const override;
  void download(std::span<const std::byte> from, std::byte* to, void* stream) const override;
  void synchronize() const override;

  bool copies(const Tensor& source, const TensorDesc& target) const override;
  bool quantizes_into(const TensorDesc& target) const override;
  void copy(const Tensor& source, const Tensor& target, void* stream) const override;
  void quantize(const Array& values, const Tensor& target, void* stream) const override;
  void dequantize(const Tensor& tensor, const Array& out, void* stream) const override;
  void unary(nyb_unary_op op, const Array& x, const Array& out, void* stream) const override;
  std::unique_ptr<Schedule> schedule_matmul(const MatmulSpec& spec) const override;
  std::unique_ptr<Schedule> schedule_gather(const TensorDesc& weights, nyb_out_of_range out_of_range) const override;
  std::vector<Trial> trials_for(const TensorDesc& weights, const MatmulSpec& spec) const override {
    return product_trials(weights, spec);
  }
  void aside(const std::function<void(void* stream)>& work) const override { work(context().aside_queue()); }

 private:
  template <class T>
  T property(cl_device_info which) const {
    return info<T>(library().clGetDeviceInfo, id_, which);
  }

  // Refuses the child of a fork.
  Context& context() const;
  Queue queue(void* stream) const { return {context(), context().queue(stream)}; }
  template <class Make>
  Owned<cl_mem> allocated(int64_t bytes, Make make) const;
  Owned<cl_mem> new_buffer(int64_t bytes) const;
  // Blocks. `on_buffer` and `on_image` are OpenCL's functions that write, or those that read.
  template <class Byte>
  void transfer(std::span<std::byte> placed, Byte* host, void* stream, auto on_buffer, auto on_image) const;

  nyb_device number_;
  cl_device_id id_;
  cl_context given_;
  pid_t process_ = getpid();  // a driver may start threads as soon as it lists its devices
  mutable std::mutex mutex_;
  mutable std::atomic<Context*> context_ = nullptr;  // never destroyed
};

}  // namespace nyb::opencl
