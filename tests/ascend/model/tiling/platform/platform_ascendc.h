// Stands in for CANN's header, and describes an Ascend910B4.
#pragma once

#include "machine.hpp"

// NOLINTBEGIN(readability-identifier-naming): these are CANN's names.
namespace platform_ascendc {

enum class CoreMemType { L0_A, L0_B, L0_C, L1, UB };

class PlatformAscendC {
 public:
  uint32_t GetCoreNumAic() const { return model::kCubeCores; }
  uint32_t GetCoreNumAiv() const { return model::kVectorCores; }
  uint32_t GetLibApiWorkSpaceSize() const { return model::kSystemWorkspaceBytes; }

  void GetCoreMemSize(const CoreMemType& memory, uint64_t& bytes) const {
    constexpr std::array kBytes{model::kL0aBytes, model::kL0bBytes, model::kL0cBytes, model::kL1Bytes,
                                model::kUnifiedBytes};
    bytes = kBytes[static_cast<int>(memory)];
  }
};

struct PlatformAscendCManager {
  static PlatformAscendC* GetInstance() {
    static PlatformAscendC only;
    return &only;
  }
};

}  // namespace platform_ascendc
// NOLINTEND(readability-identifier-naming)
