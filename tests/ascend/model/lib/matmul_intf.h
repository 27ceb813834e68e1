// Stands in for CANN's header: Matmul on a cube core, between row-major matrices in global memory.
#pragma once

#include "kernel_operator.h"
#include "kernel_tiling/kernel_tiling.h"

#ifndef ASCENDC_CUBE_ONLY
#error "the model has no Matmul that a vector core drives"
#endif

// NOLINTBEGIN(readability-identifier-naming): these are CANN's names.
#define REGIST_MATMUL_OBJ(pipe, workspace, object, tiling) (object).start(pipe, workspace, *(tiling))

enum class CubeFormat { ND };

// The launch has checked the workspace, which the model does not use.
inline uint8_t* GetSysWorkSpacePtr() { return nullptr; }

namespace AscendC {

template <TPosition kPosition, CubeFormat kFormat, class Element, bool kIsTransposed = false>
struct MatmulType {
  static_assert(kPosition == TPosition::GM);
  using T = Element;
  static constexpr bool kTransposed = kIsTransposed;
};

template <class A, class B, class C>
class Matmul {
  static_assert(!A::kTransposed && B::kTransposed, "the model has only x times transposed weights");

 public:
  void start(TPipe* /*pipe*/, uint8_t* /*workspace*/, const tiling::TCubeTiling& tiling) {
    using model::require;
    require(!model::core().has_buffers(), "REGIST_MATMUL_OBJ comes after an InitBuffer");
    require(kTypeOf<typename A::T> == kTypeOf<typename B::T>, "Matmul does not take operands of two types");
    constexpr int64_t kBytes = sizeof(typename A::T);
    require(tiling.element_bytes == kBytes, "the tiling is for another type");
    require(tiling.baseM % 16 == 0 && tiling.baseN % 16 == 0 && tiling.baseK * kBytes % 32 == 0,
            "the tiling is not in whole fractals");
    const int64_t a = kBytes * tiling.baseM * tiling.baseK;
    const int64_t b = kBytes * tiling.baseN * tiling.baseK;
    require(a * tiling.dbL0A <= model::kL0aBytes, "L0A is overfull");
    require(b * tiling.dbL0B <= model::kL0bBytes, "L0B is overfull");
    require(int64_t{4} * tiling.baseM * tiling.baseN * tiling.dbL0C <= model::kL0cBytes, "L0C is overfull");
    require(a * tiling.depthA1 + b * tiling.depthB1 <= model::kL1Bytes, "L1 is overfull");
    tiling_ = tiling;
  }

  void SetOrgShape(int /*m*/, int n, int k) {
    tile_.n_pitch = n;
    tile_.k_pitch = k;
  }

  void SetSingleShape(int m, int n, int k) {
    model::require(
        m > 0 && n > 0 && k > 0 && m <= tiling_.singleCoreM && n <= tiling_.singleCoreN && k <= tiling_.singleCoreK,
        "a tile is empty, or larger than its tiling");
    tile_.m = m;
    tile_.n = n;
    tile_.k = k;
  }

  void SetTensorA(const GlobalTensor<typename A::T>& a, bool transposed) {
    model::require(!transposed, "A is not declared as transposed");
    tile_.a = a.data();
  }

  void SetTensorB(const GlobalTensor<typename B::T>& b, bool transposed) {
    model::require(transposed, "B is declared as transposed");
    tile_.b = b.data();
  }

  void IterateAll(const GlobalTensor<typename C::T>& c) {
    model::require(tile_.m > 0 && tile_.c == nullptr, "IterateAll lacks a shape, or the End of the one before");
    tile_.c = c.data();
    model::multiply(tile_);
  }

  void End() { tile_.a = tile_.b = tile_.c = nullptr; }

 private:
  tiling::TCubeTiling tiling_{};
  model::CubeTile tile_{kTypeOf<typename A::T>, kTypeOf<typename C::T>, nullptr, nullptr, nullptr, 0, 0, 0, 0, 0};
};

}  // namespace AscendC
// NOLINTEND(readability-identifier-naming)
