// Stands in for CANN's header: a tiler for one core, whose base tile the caller fixes.
#pragma once

#include <algorithm>

#include "kernel_tiling/kernel_tiling.h"
#include "tiling/platform/platform_ascendc.h"

// NOLINTBEGIN(readability-identifier-naming): these are CANN's names.
namespace matmul_tiling {

enum class TPosition { GM };
enum class CubeFormat { ND };
enum class DataType { DT_FLOAT, DT_FLOAT16, DT_BF16, DT_INT8, DT_INT32 };

class MultiCoreMatmulTiling {
 public:
  explicit MultiCoreMatmulTiling(const platform_ascendc::PlatformAscendC& /*platform*/) {}

  void SetDim(int32_t cores) { need(cores == 1); }
  void SetAType(TPosition /*position*/, CubeFormat /*format*/, DataType type, bool transposed) {
    need(!transposed);
    type_ = type;
    tiling_.element_bytes = type == DataType::DT_FLOAT ? 4 : type == DataType::DT_INT8 ? 1 : 2;
  }
  void SetBType(TPosition /*position*/, CubeFormat /*format*/, DataType type, bool transposed) {
    need(transposed && type == type_);
  }
  void SetCType(TPosition /*position*/, CubeFormat /*format*/, DataType type) {
    need(type == (type_ == DataType::DT_INT8 ? DataType::DT_INT32 : DataType::DT_FLOAT));
  }
  void SetOrgShape(int32_t m, int32_t n, int32_t k) {
    need(m > 0 && n > 0 && k > 0);
    tiling_.M = m;
  }
  void SetShape(int32_t m, int32_t n, int32_t k) {
    tiling_.singleCoreM = m;
    tiling_.singleCoreN = n;
    tiling_.singleCoreK = k;
  }
  void SetFixSplit(int32_t m, int32_t n, int32_t k) {
    need(m % 16 == 0 && n % 16 == 0 && m < tiling_.singleCoreM + 16 && n < tiling_.singleCoreN + 16 && k == -1);
    tiling_.baseM = m;
    tiling_.baseN = n;
  }
  void EnableBias(bool enabled) { need(!enabled); }
  void SetBufferSpace(int32_t l1, int32_t l0c, int32_t unified) { need(l1 == -1 && l0c == -1 && unified == -1); }

  // The deepest step that L0A and L0B hold twice, and as many steps as L1 holds.
  int64_t GetTiling(AscendC::tiling::TCubeTiling& out) {
    need(tiling_.baseM > 0 && tiling_.baseN > 0 && int64_t{4} * tiling_.baseM * tiling_.baseN <= model::kL0cBytes);
    if (!valid_) return -1;
    const int64_t step_bytes = std::min(model::kL0aBytes / tiling_.baseM, model::kL0bBytes / tiling_.baseN) / 64 * 32;
    if (step_bytes == 0) return -1;
    out = tiling_;
    out.baseK = static_cast<int32_t>(step_bytes / out.element_bytes);
    out.depthA1 = out.depthB1 = static_cast<int32_t>(model::kL1Bytes / (step_bytes * (out.baseM + out.baseN)));
    out.dbL0A = out.dbL0B = 2;
    out.dbL0C = 1;
    return 0;
  }

 private:
  void need(bool holds) { valid_ = valid_ && holds; }

  AscendC::tiling::TCubeTiling tiling_{};
  DataType type_ = DataType::DT_INT32;
  bool valid_ = true;
};

}  // namespace matmul_tiling
// NOLINTEND(readability-identifier-naming)
