#include "driver.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

namespace checks {
namespace {

Tampering tampering;

// No check reads or writes the user's cache of programs.
const bool has_no_cache = setenv("NYBBLE_OPENCL_CACHE", "", 1) == 0;

const bool added = add_trial_checks({[](Watcher watcher) { tampering.watcher = std::move(watcher); },
                                     [](const DeviceCheck& check) { check(NewContext().device); }});

cl_int answer_with(const void* value, size_t bytes, void* out, size_t* out_bytes) {
  if (out != nullptr) std::memcpy(out, value, bytes);
  if (out_bytes != nullptr) *out_bytes = bytes;
  return CL_SUCCESS;
}

}  // namespace

Tampered::Tampered(Tampering changes) { tampering = std::move(changes); }
Tampered::~Tampered() { tampering = {}; }

NewContext::NewContext() {
  cl_platform_id platform = nullptr;
  expect(clGetPlatformIDs(1, &platform, nullptr) == CL_SUCCESS &&
             clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &id, nullptr) == CL_SUCCESS,
         "no device");
  context = clCreateContext(nullptr, 1, &id, nullptr, nullptr, nullptr);
  device = nybble::device_from_opencl(context, id);
}

}  // namespace checks

using checks::tampering;

#define LOADERS(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, #function))
#define EXPORTED extern "C" __attribute__((visibility("default")))

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
EXPORTED cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint axes, const size_t* offset,
                                       const size_t* global, const size_t* local, cl_uint count, const cl_event* events,
                                       cl_event* event) {
  if (tampering.watcher && !tampering.watcher(kernel, queue)) return CL_SUCCESS;
  return LOADERS(clEnqueueNDRangeKernel)(queue, kernel, axes, offset, global, local, count, events, event);
}

EXPORTED cl_int clGetDeviceInfo(cl_device_id id, cl_device_info which, size_t room, void* out, size_t* out_bytes) {
  if (which == CL_DEVICE_IMAGE2D_MAX_HEIGHT && tampering.most_image_rows != 0)
    return checks::answer_with(&tampering.most_image_rows, sizeof(size_t), out, out_bytes);
  if (which == CL_DRIVER_VERSION && !tampering.driver_version.empty())
    return checks::answer_with(tampering.driver_version.c_str(), tampering.driver_version.size() + 1, out, out_bytes);
  return LOADERS(clGetDeviceInfo)(id, which, room, out, out_bytes);
}

// nybble gives no lengths.
EXPORTED cl_program clCreateProgramWithSource(cl_context context, cl_uint count, const char** texts,
                                              const size_t* /*lengths*/, cl_int* status) {
  ++checks::programs_from_source;
  std::string source;
  for (const char* text : std::span(texts, count)) source += text;
  if (const size_t at = source.find(tampering.right_source); at != std::string::npos)
    source.replace(at, tampering.right_source.size(), tampering.wrong_source);
  const char* whole = source.c_str();
  return LOADERS(clCreateProgramWithSource)(context, 1, &whole, nullptr, status);
}

EXPORTED cl_program clCreateProgramWithBinary(cl_context context, cl_uint count, const cl_device_id* ids,
                                              const size_t* sizes, const unsigned char** binaries, cl_int* statuses,
                                              cl_int* status) {
  ++checks::programs_from_binaries;
  if (!tampering.refuses_binaries)
    return LOADERS(clCreateProgramWithBinary)(context, count, ids, sizes, binaries, statuses, status);
  if (status != nullptr) *status = CL_INVALID_BINARY;
  return nullptr;
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
