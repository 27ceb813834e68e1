// All that a build without the CUDA toolkit has of this back end.
#include "backends/device.hpp"

namespace nyb::cuda {

const Census& census() {
  static const Census& none = census_of_nothing(
      "this nybble was built without CUDA; build it again with the CUDA toolkit's nvcc (12.0 or later) on PATH");
  return none;
}

}  // namespace nyb::cuda
