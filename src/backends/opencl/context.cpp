#include "backends/opencl/context.hpp"

#include <utility>

namespace nyb::opencl {

Context::Context(cl_context context, cl_device_id device)
    : context_(context),
      device_(device),
      own_queue_(NYB_CL_MAKE(clCreateCommandQueue, context, device, cl_command_queue_properties{0})) {
  cl_long16 none{};
  fault_.reset(NYB_CL_MAKE(clCreateBuffer, context, cl_mem_flags{CL_MEM_COPY_HOST_PTR}, sizeof(none), &none));
}

cl_command_queue Context::queue(void* stream) {
  if (stream == nullptr) return own_queue_.get();
  auto* given = static_cast<cl_command_queue>(stream);
  const std::scoped_lock lock(queues_mutex_);
  if (std::ranges::count(busy_, given, &Owned<cl_command_queue>::get) > 0) return given;
  const auto get = library().clGetCommandQueueInfo;
  if (info<cl_context>(get, given, CL_QUEUE_CONTEXT) != context_ ||
      info<cl_device_id>(get, given, CL_QUEUE_DEVICE) != device_) {
    fail("the queue belongs to another OpenCL context or device; nyb_device_from_opencl gives the device for it");
  }
  if ((info<cl_command_queue_properties>(get, given, CL_QUEUE_PROPERTIES) & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) !=
      0) {
    fail("the queue runs its work out of order; it must be an in-order one");
  }
  NYB_CL(clRetainCommandQueue, given);
  return busy_.emplace_back(given).get();
}

const Program& Context::program(const std::string& options) {
  const std::scoped_lock lock(programs_mutex_);
  return programs_.try_emplace(options, context_, device_, options).first->second;
}

Fault Context::synchronize() {
  const std::scoped_lock lock(queues_mutex_);
  for (const auto& queue : std::exchange(busy_, {})) NYB_CL(clFinish, queue.get());
  Fault fault;
  NYB_CL(clEnqueueReadBuffer, own_queue_.get(), fault_.get(), CL_TRUE, 0, sizeof(fault), &fault, 0, nullptr, nullptr);
  const Fault none;
  if (fault.kind != Fault::kNone)
    NYB_CL(clEnqueueWriteBuffer, own_queue_.get(), fault_.get(), CL_TRUE, 0, sizeof(none), &none, 0, nullptr, nullptr);
  return fault;
}

}  // namespace nyb::opencl
