#pragma once

#include <ostream>

#include "nybble/nybble.h"

namespace nyb {

// A kind of device has this many numbers, from its constant in nybble.h on.
constexpr int kDevicesPerKind = 256;

// Prints as "cpu" or "cuda:0".
struct DeviceName {
  nyb_device device;
};

inline std::ostream& operator<<(std::ostream& out, DeviceName name) {
  if (name.device == NYB_CPU) return out << "cpu";
  if (name.device / kDevicesPerKind == NYB_CUDA / kDevicesPerKind) return out << "cuda:" << name.device - NYB_CUDA;
  return out << "device " << name.device;
}

}  // namespace nyb
