// Where kernels are launched, and where they leave what they find wrong.
#pragma once

#include "backends/fault.hpp"
#include "core/sizes.hpp"
#include "nybble/cuda.cuh"
#include "simd/simd.hpp"

namespace nyb::cuda {

using nybble::cuda::for_each_index;
using nybble::cuda::detail::LaunchShape;

constexpr int kWarpLanes = 32;
constexpr unsigned kWholeWarp = 0xffffffff;
// Of the element-wise kernels, most of which need more registers than a block of 1024 could have.
constexpr int kBlockThreads = 256;

// A fault with all that the host knows filled in.
struct Reporter {
  Fault* kept;
  Fault fault;

  // The first report wins.
  __device__ void report(int64_t position, int64_t value, int32_t kind = Fault::kNone) const {
    if (atomicCAS(&kept->kind, Fault::kNone, kind == Fault::kNone ? fault.kind : kind) != Fault::kNone) return;
    kept->position = position;
    kept->value = value;
    kept->limit = fault.limit;
    kept->shape = fault.shape;
  }
};

// A stream of the current device.
struct Queue {
  cudaStream_t stream;
  Fault* fault;

  Reporter reporter(Fault::Kind kind, const Shape& shape, int64_t limit) const {
    return {fault, {kind, 0, 0, limit, shape}};
  }
  // For a kernel that calls for_each_index.
  LaunchShape over(int64_t count, size_t shared_bytes = 0) const {
    return {nybble::cuda::blocks_for(count, kBlockThreads), kBlockThreads, shared_bytes, stream};
  }
};

}  // namespace nyb::cuda
