// Stands in for CANN's header, with the fields that are used.
#pragma once

#include <cstdint>

namespace AscendC::tiling {

struct TCubeTiling {
  int32_t M;
  int32_t singleCoreM;
  int32_t singleCoreN;
  int32_t singleCoreK;
  int32_t baseM;  // these three are what L0 holds
  int32_t baseN;
  int32_t baseK;
  int32_t depthA1;  // how many of those L1 holds
  int32_t depthB1;
  int32_t dbL0A;  // 2 for a double buffer
  int32_t dbL0B;
  int32_t dbL0C;
  int32_t element_bytes;  // the model's own, to tell a tiling that was made for another type
};

}  // namespace AscendC::tiling
