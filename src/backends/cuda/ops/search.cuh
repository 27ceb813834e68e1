// The searches of src/quantize, with a thread for each lane. They give the same bytes as the CPU.
#pragma once

#include "backends/cuda/view.cuh"
#include "backends/search_job.hpp"
#include "quantize/quantizer.hpp"

namespace nyb::cuda {

// The search for the least squared error, in every block of a tensor.
struct BlockSearch {
  View values;
  int64_t rows;
  int64_t rows_per_matrix;
  const float* importance;  // null for no search
  int64_t importance_count;
  bool always;
  std::byte* blocks;
  Reporter reporter;
};

// The kernels of one block format. With a codebook, both need a copy of `codebook` on the device.
struct SearchKernels {
  void (*search)(const BlockSearch& job, const std::byte* codebook, const Queue& queue);
  void (*feed)(const FeedbackChunk& chunk, const std::byte* codebook, const Queue& queue);
  std::span<const std::byte> (*codebook)();
};

// It serves the block formats, and f8_e4m3, which has only `feed`.
const SearchKernels& search_kernels_of(nyb_format format);

int64_t search_workspace_bytes(const SearchJob& job);
// Does the work of Accelerator::search.
bool search(const SearchJob& job, std::byte* workspace, cudaStream_t stream);

}  // namespace nyb::cuda
