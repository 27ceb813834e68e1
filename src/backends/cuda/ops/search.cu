// Runs a search, and does the parts of error feedback that are the same for every format.
#include <cfloat>

#include "backends/cuda/operations.cuh"
#include "backends/cuda/ops/search.cuh"

namespace nyb::cuda {
namespace {

// Feedback takes this many rows at a time, which bounds its workspace.
constexpr int64_t kMostRows = 32 << 10;
// A thread of the carry has this many rows of F, and four rows of the weights.
constexpr int kCarryRows = 8;
constexpr int kCarryTiles = kFeedbackColumns / kCarryRows;

// Where the parts of the workspace start. It begins with the search's own record of a fault.
struct Workspace {
  static constexpr int64_t kCodebookAt = 256;
  static_assert(sizeof(Fault) <= kCodebookAt);

  int width;  // of a column: its floats are whole lines of the cache, so a warp reads no more lines than it must
  int64_t columns_at;
  int64_t carried_at;
  int64_t bytes;

  explicit Workspace(const SearchJob& job) {
    const TensorDesc& desc = job.target.desc();
    width = job.factor == nullptr ? 0 : static_cast<int>(round_up(std::min(desc.n(), kMostRows), kWarpLanes));
    columns_at = kCodebookAt + round_up(std::ssize(search_kernels_of(desc.format->id).codebook()), 256);
    carried_at = columns_at + desc.k() * width * 4;
    bytes = carried_at + int64_t{kFeedbackColumns} * width * 4;
  }
};

// Reports an entry of the lower triangle that is not finite, or one of the diagonal that is not positive. Each warp has
// a row.
__global__ void check_factor(const float* factor, int64_t k, Reporter reporter) {
  for_each_index(k * kWarpLanes, [&](int64_t index) {
    const int64_t row = index / kWarpLanes;
    for (int64_t column = index % kWarpLanes; column <= row; column += kWarpLanes) {
      const float entry = factor[row * k + column];
      if (magnitude_bits(entry) >= kInfinityBits || (column == row && entry < FLT_MIN))
        reporter.report(row * k + column, to_bits(entry));
    }
  });
}

// Lays the rows side by side, with their columns in the order. The last row is repeated to fill the width.
__global__ void lay_columns(const __grid_constant__ View values, Range rows, const int64_t* order, int width,
                            float* columns) {
  for_each_index(values.columns * width, [&](int64_t index) {
    columns[index] = values.get(values.row(smaller(rows.begin + index % width, rows.end - 1)), order[index / width]);
  });
}

// Multiplies the chunk's rows of F by the errors of all earlier columns. As on the CPU, each sum is one chain of FMAs
// in order of those columns. A warp reads one entry of F at a time and 512 consecutive bytes of errors, and the warps
// of a thread block read the same errors.
__global__ void __launch_bounds__(kBlockThreads)
    carry_errors(const float* factor, int64_t k, Range chunk, const float* errors, int rows, int width,
                 float* carried) {
  for_each_index(divide_up(rows, 4 * kWarpLanes) * kCarryTiles * kWarpLanes, [&](int64_t index) {
    const int64_t row = 4 * (index / (kCarryTiles * kWarpLanes) * kWarpLanes + index % kWarpLanes);
    const int64_t first = index / kWarpLanes % kCarryTiles * kCarryRows;
    if (row >= rows || first >= chunk.size()) return;
    const float* entries[kCarryRows];
    float4 sums[kCarryRows] = {};
    NYB_UNROLL
    for (int j = 0; j < kCarryRows; ++j) entries[j] = factor + smaller(chunk.begin + first + j, chunk.end - 1) * k;
    for (int64_t done = 0; done < chunk.begin; done += 4) {
      NYB_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float4 four = *reinterpret_cast<const float4*>(errors + (done + i) * width + row);
        NYB_UNROLL
        for (int j = 0; j < kCarryRows; ++j) {
          const float entry = entries[j][done + i];
          sums[j] = {fma(entry, four.x, sums[j].x), fma(entry, four.y, sums[j].y), fma(entry, four.z, sums[j].z),
                     fma(entry, four.w, sums[j].w)};
        }
      }
    }
    NYB_UNROLL
    for (int j = 0; j < kCarryRows; ++j) *reinterpret_cast<float4*>(carried + (first + j) * width + row) = sums[j];
  });
}

// Waits for the stream.
bool has_fault(const Queue& queue) {
  Fault fault;
  NYBBLE_CUDA_CHECK(cudaMemcpyAsync(&fault, queue.fault, sizeof(fault), cudaMemcpyDefault, queue.stream));
  NYBBLE_CUDA_CHECK(cudaStreamSynchronize(queue.stream));
  return fault.kind != Fault::kNone;
}

void feed(const SearchJob& job, std::byte* workspace, const Queue& queue) {
  const TensorDesc& desc = job.target.desc();
  const int64_t k = desc.k();
  const int64_t row_bytes = desc.format->bytes(k);
  const Workspace parts(job);
  auto* columns = reinterpret_cast<float*>(workspace + parts.columns_at);
  auto* carried = reinterpret_cast<float*>(workspace + parts.carried_at);
  Range{0, desc.n()}.for_each_piece(kMostRows, [&](Range rows) {
    const auto count = static_cast<int>(rows.size());
    NYBBLE_CUDA_LAUNCH(lay_columns, (queue.over(k * parts.width)), View::of_rows(job.values), rows, job.order,
                       parts.width, columns);
    Range{0, k}.for_each_piece(kFeedbackColumns, [&](Range chunk) {
      if (job.stop.requested()) return;
      NYBBLE_CUDA_LAUNCH(carry_errors, (queue.over(divide_up(count, 4 * kWarpLanes) * kCarryTiles * kWarpLanes)),
                         job.factor, k, chunk, columns, count, parts.width, carried);
      search_kernels_of(desc.format->id)
          .feed({static_cast<int>(chunk.size()), count, parts.width, job.factor + chunk.begin * (k + 1), k,
                 job.order + chunk.begin, columns + chunk.begin * parts.width, carried,
                 job.target.writable_data() + rows.begin * row_bytes, row_bytes, nullptr},
                workspace + Workspace::kCodebookAt, queue);
      // A chunk takes milliseconds. Without this wait, all would be queued before the caller could ask to stop.
      NYBBLE_CUDA_CHECK(cudaStreamSynchronize(queue.stream));
    });
  });
}

}  // namespace

int64_t search_workspace_bytes(const SearchJob& job) { return Workspace(job).bytes; }

bool search(const SearchJob& job, std::byte* workspace, cudaStream_t stream) {
  const TensorDesc& desc = job.target.desc();
  const SearchKernels& kernels = search_kernels_of(desc.format->id);
  const Queue queue{stream, reinterpret_cast<Fault*>(workspace)};
  const Reporter reporter = queue.reporter(Fault::kWeight, desc.shape, desc.format->id);
  std::byte* codebook = workspace + Workspace::kCodebookAt;
  NYBBLE_CUDA_CHECK(cudaMemsetAsync(queue.fault, 0, sizeof(Fault), stream));
  if (const auto bytes = kernels.codebook(); !bytes.empty())
    NYBBLE_CUDA_CHECK(cudaMemcpyAsync(codebook, bytes.data(), bytes.size(), cudaMemcpyDefault, stream));

  // Before feedback, the fast method only finds out whether the format can hold the values.
  const bool fits_apart = has_quantizer(desc.format->id);
  if (fits_apart) quantize(job.values, job.target, queue);
  if (!fits_apart || job.factor == nullptr) {
    kernels.search({View::of_rows(job.values), desc.shape.rows(), desc.n(), job.importance.data(),
                    std::ssize(job.importance), job.always, job.target.writable_data(), reporter},
                   codebook, queue);
  }
  if (job.factor != nullptr)
    NYBBLE_CUDA_LAUNCH(check_factor, (queue.over(desc.k() * kWarpLanes)), job.factor, desc.k(), reporter);
  if (has_fault(queue)) return false;
  if (job.factor != nullptr) feed(job, workspace, queue);
  return true;
}

}  // namespace nyb::cuda
