// What nybble keeps for one device in one OpenCL context: its queues, its programs and its fault.
#pragma once

#include <vector>

#include "backends/fault.hpp"
#include "backends/opencl/memory.hpp"
#include "backends/opencl/program.hpp"

namespace nyb::opencl {

class Context {
 public:
  // Keeps the context until the process ends.
  Context(cl_context context, cl_device_id device);

  cl_context get() const { return context_; }
  cl_mem fault() const { return fault_.get(); }

  // The caller's, which synchronize() will then wait for, or nybble's own for null.
  cl_command_queue queue(void* stream);
  // Built at its first use.
  const Program& program(const std::string& options);
  // Waits for every queue, and takes the fault.
  Fault synchronize();

 private:
  cl_context context_;
  cl_device_id device_;
  Owned<cl_command_queue> own_queue_;
  Owned<cl_mem> fault_;
  std::mutex queues_mutex_;
  std::vector<Owned<cl_command_queue>> busy_;
  std::mutex programs_mutex_;
  std::map<std::string, Program> programs_;
};

// A Fault as the kernels take and leave it: its kind, position and value are the first three words.
static_assert(sizeof(Fault) <= sizeof(cl_long16) && offsetof(Fault, position) == 8 && offsetof(Fault, value) == 16);

}  // namespace nyb::opencl
