// The checks' hold on the OpenCL driver. The program defines a few of OpenCL's functions itself, so nybble finds those
// before the loader's. Each passes the call on, changed as a Tampering says.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl_icd.h>

#include <atomic>

#include "../devices/trials.hpp"

namespace checks {

struct Tampering {
  Watcher watcher{};
  std::string right_source{};  // if not empty, this text of the kernels is replaced by the next
  std::string wrong_source{};
  std::string driver_version{};  // if not empty
  size_t most_image_rows = 0;    // if not 0
  bool refuses_binaries = false;
};

// It holds while this lives.
class Tampered {
 public:
  explicit Tampered(Tampering changes);
  Tampered(const Tampered&) = delete;
  Tampered& operator=(const Tampered&) = delete;
  ~Tampered();
};

// How many programs were made from source, and from a binary.
inline std::atomic<int> programs_from_source = 0;
inline std::atomic<int> programs_from_binaries = 0;

// A new context on the first device. To nybble it is a device that has built no program and tried no kernel.
class NewContext {
 public:
  NewContext();
  NewContext(const NewContext&) = delete;
  NewContext& operator=(const NewContext&) = delete;
  ~NewContext() { clReleaseContext(context); }

  cl_device_id id = nullptr;
  cl_context context;
  nyb_device device;
};

}  // namespace checks
