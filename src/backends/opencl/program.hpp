// The kernels' source, built for one device and one kind of tensor.
#pragma once

#include <map>
#include <mutex>

#include "backends/opencl/library.hpp"
#include "core/tensor_desc.hpp"

namespace nyb::opencl {

// A work-group's tile in the two products. The second has a row for each work-item.
constexpr int kFewRows = 4;
constexpr int kFewOutputs = 8;
constexpr int kManyOutputs = 64;
// Work-groups have a power of two of items within these, as large as the device allows.
constexpr int kLeastItems = 8;
constexpr int kMostItems = 64;

// As the kernels number them.
enum GroupingCode : cl_int { kDenseCode, kSizesCode, kEndsCode, kExpertsCode };

// The options that select the kernels for these weights. The kernels that take no weights have kElementwise.
std::string options_for(const TensorDesc& weights);
constexpr const char* kElementwise = "-DELEMENTWISE";

class Program {
 public:
  // A failure reports the compiler's log.
  Program(cl_context context, cl_device_id device, const std::string& options);

  int items() const { return items_; }

  // Queues `groups` work-groups. An argument is passed as its bytes.
  template <class... Arguments>
  void run(cl_command_queue queue, std::string_view name, int64_t groups, const Arguments&... arguments) const {
    const std::scoped_lock lock(mutex_);  // a kernel holds its arguments
    cl_kernel kernel = kernels_.find(name)->second.get();
    cl_uint index = 0;
    (arguments_to(kernel, index, arguments), ...);
    enqueue(queue, kernel, groups);
  }

 private:
  // One that has `pass` stands for several.
  template <class Argument>
  static void arguments_to(cl_kernel kernel, cl_uint& index, const Argument& argument) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): some are handles
    const auto set = [&](const auto& value) { NYB_CL(clSetKernelArg, kernel, index++, sizeof(value), &value); };
    if constexpr (requires { argument.pass(set); }) {
      argument.pass(set);
    } else {
      set(argument);
    }
  }

  // Gives whether every kernel can have work-groups of items_.
  bool build(cl_context context, cl_device_id device, const std::string& options);
  void enqueue(cl_command_queue queue, cl_kernel kernel, int64_t groups) const;

  int items_;
  size_t most_items_;  // in one launch
  std::map<std::string_view, Owned<cl_kernel>> kernels_;
  mutable std::mutex mutex_;
};

}  // namespace nyb::opencl
