// Compiles the searches of src/quantize for each format.
#include "backends/cuda/kinds.cuh"
#include "backends/cuda/ops/quantized_formats.cuh"
#include "backends/cuda/ops/search.cuh"
#include "quantize/f8_feedback.hpp"
#include "quantize/methods.hpp"

namespace nyb::cuda {
namespace {

// Feedback has only a thread for each row, so a thread block is one warp, and the rows spread over all multiprocessors.
LaunchShape over_rows(int rows, const Queue& queue) {
  return {nybble::cuda::blocks_for(rows, kWarpLanes), kWarpLanes, 0, queue.stream};
}

// Each kernel gets its own copy of the machine code of all that it calls. So the formats with a codebook, which share
// nearly all of theirs, share their kernels too.
struct AnyCodebook {};
template <class Format>
using KernelKey = std::conditional_t<HasCodebook<Format>, AnyCodebook, Format>;

// Calls work(the format's methods). Their scratch is local memory, in which a warp's accesses to one index coalesce.
template <class Key, class Work>
NYB_INLINE void with_methods([[maybe_unused]] nyb_format format, [[maybe_unused]] const std::byte* codebook,
                             Work work) {
  if constexpr (std::is_same_v<Key, AnyCodebook>) {
    SearchScratch scratch;
    with_block_kind(format, [&](auto kind) {
      using Format = typename decltype(kind)::Format;
      if constexpr (HasCodebook<Format>) work(Methods<Format>{*reinterpret_cast<const Codebook*>(codebook), scratch});
    });
  } else {
    work(Methods<Key>{});
  }
}

// Gives the bits of the greatest magnitude.
[[gnu::noinline]] __device__ U32 read_block(const View& view, int64_t row, int64_t first, int size, float* values) {
  const std::byte* elements = view.row(row);
  U32 largest = 0;
  for (int done = 0; done < size; done += kRun) {
    float run[kRun] = {};
    view.get_run(elements, first + done, run);
    NYB_UNROLL
    for (int i = 0; i < kRun; ++i) values[done + i] = run[i], largest = larger(largest, magnitude_bits(run[i]));
  }
  return largest;
}

// It starts from what quantize() has stored, or if that lacks the format, fits the block first.
template <class Format>
[[gnu::noinline]] __device__ void search_block(const Methods<Format>& methods, const BlockSearch& job, int64_t index) {
  constexpr int kSize = Format::kGeometry.size;
  const int64_t k = job.values.columns;
  const int64_t row = index * kSize / k;
  const int64_t first = index * kSize % k;
  float values[kSize];
  typename Format::Fields block{};
  [[maybe_unused]] const U32 largest = read_block(job.values, row, first, kSize, values);
  std::byte* stored = job.blocks + index * Format::kBytes;
  if constexpr (kHasQuantizer<Format>) {
    Format::read({stored, LaneOffsets(0, 1)}, block);
  } else if (largest >= Methods<Format>::kTooLargeBits || !methods.fit(values, block)) {
    return job.reporter.report(index * kSize, largest);
  }
  if (job.importance == nullptr) return;
  const float* importance = job.importance + row / job.rows_per_matrix * k % job.importance_count + first;
  float weights[kSize];
  NYB_ROLLED
  for (int i = 0; i < kSize; ++i) weights[i] = importance[i];
  const float greatest = normalize(weights, kSize);
  methods.improve(values, weights, job.always ? 1 : greatest, block);
  Format::write(block, {stored, LaneOffsets(0, 1)});
}

// Each thread has a block. The limit of two thread blocks' registers keeps enough warps to hide local memory's latency.
template <class Key>
__global__ void __launch_bounds__(kBlockThreads, 2)
    search_blocks(const __grid_constant__ BlockSearch job, int64_t blocks, nyb_format format,
                  const std::byte* codebook) {
  for_each_index(blocks, [&](int64_t index) {
    with_methods<Key>(format, codebook, [&](const auto& methods) { search_block(methods, job, index); });
  });
}

// Each thread has a row.
template <class Key>
__global__ void __launch_bounds__(kWarpLanes)
    feed_rows(const __grid_constant__ FeedbackChunk chunk, [[maybe_unused]] nyb_format format,
              [[maybe_unused]] const std::byte* codebook) {
  for_each_index(chunk.rows, [&](int64_t index) {
    const auto row = static_cast<int>(index);
    if constexpr (std::is_same_v<Key, F8E4M3>) {
      feed_f8(chunk, row);
    } else {
      with_methods<Key>(format, codebook, [&](const auto& methods) { feed_blocks(methods, chunk, row); });
    }
  });
}

template <class Format>
void launch_search(const BlockSearch& job, const std::byte* codebook, const Queue& queue) {
  const int64_t blocks = job.rows * job.values.columns / Format::kGeometry.size;
  NYBBLE_CUDA_LAUNCH(search_blocks<KernelKey<Format>>, (queue.over(blocks)), job, blocks, nyb_format{Format::kId},
                     codebook);
}

template <class Format>
void launch_feed(const FeedbackChunk& chunk, const std::byte* codebook, const Queue& queue) {
  NYBBLE_CUDA_LAUNCH(feed_rows<KernelKey<Format>>, (over_rows(chunk.rows, queue)), chunk, nyb_format{Format::kId},
                     codebook);
}

template <class Format>
std::span<const std::byte> codebook_bytes() {
  if constexpr (HasCodebook<Format>) {
    static_assert(std::is_trivially_copy_constructible_v<Codebook>);
    return std::as_bytes(std::span(&Codebook::of<Format>(), 1));
  } else {
    return {};
  }
}

template <class Format>
struct KernelsOf {
  static constexpr SearchKernels kValue{launch_search<Format>, launch_feed<Format>, codebook_bytes<Format>};
};

template <PlainFormat Format>
struct KernelsOf<Format> {};

template <>
struct KernelsOf<F8E4M3> {
  static constexpr SearchKernels kValue{nullptr, launch_feed<F8E4M3>, codebook_bytes<F8E4M3>};
};

}  // namespace

const SearchKernels& search_kernels_of(nyb_format format) {
  return *AllFormats::find<SearchKernels, KernelsOf>(format);
}

}  // namespace nyb::cuda
