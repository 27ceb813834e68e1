#pragma once

#include "backends/device.hpp"

namespace nyb::cuda {

// Asks the driver once, and starts no device. A build without the CUDA toolkit has absent.cpp's.
const Census& census();

}  // namespace nyb::cuda
