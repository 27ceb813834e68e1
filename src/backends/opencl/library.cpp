#include "backends/opencl/library.hpp"

#include "runtime/system.hpp"

namespace nyb::opencl {
namespace {

Library open_library() {
  Library opened;
  void* handle = os::open_driver(os::opencl_loaders(), "clGetPlatformIDs");  // it may be Oclgrind's
  if (handle == nullptr) {
    opened.missing = join("the OpenCL loader (", os::opencl_loaders()[0], ") is not installed");
    return opened;
  }
#define NYB_FIND(function)                                                                             \
  opened.function = reinterpret_cast<decltype(opened.function)>(os::find_function(handle, #function)); \
  if (opened.function == nullptr) opened.missing = "the OpenCL loader lacks " #function "; nybble needs OpenCL 1.2";
  NYB_OPENCL_FUNCTIONS(NYB_FIND)
#undef NYB_FIND
  return opened;
}

}  // namespace

const Library& library() {
  static const Library& opened = *new Library(open_library());  // tensors may outlive any destructor
  return opened;
}

void check(cl_int status, const char* function) {
  if (status == CL_SUCCESS) return;
  if (status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_HOST_MEMORY) {
    fail<NYB_ERROR_MEMORY>("OpenCL ran out of memory in ", function);
  }
  fail<NYB_ERROR_DEVICE>(function, " failed with OpenCL's status ", status);
}

}  // namespace nyb::opencl
