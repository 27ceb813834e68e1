// Quantizes floats into the rows layout, and gives the same bytes as the CPU.
#include "backends/cuda/operations.cuh"
#include "backends/cuda/ops/quantized_formats.cuh"
#include "backends/cuda/weights.cuh"
#include "formats/affine/bounds.hpp"
#include "quantize/fit.hpp"

namespace nyb::cuda {
namespace {

struct Encoding {
  View values;
  Weights target;
  int64_t rows;
  Reporter reporter;
};

NYB_INLINE void extend(KeyRange& range, float value) {
  range = {smaller(range.low, key_of(value)), larger(range.high, key_of(value))};
}

NYB_INLINE KeyRange over_warp(KeyRange range) {
  return {__reduce_min_sync(kWholeWarp, range.low), __reduce_max_sync(kWholeWarp, range.high)};
}

__global__ void find_range(const __grid_constant__ View values, Runs runs, KeyRange* all) {
  KeyRange range;
  runs.for_each([&](int64_t row, int64_t first) {
    float run[kRun] = {};
    values.get_run(values.row(row), first, run);
    NYB_UNROLL
    for (int i = 0; i < kRun; ++i) extend(range, first + i < values.columns ? run[i] : run[0]);
  });
  range = over_warp(range);
  if (threadIdx.x % kWarpLanes != 0) return;
  atomicMin(&all->low, range.low);
  atomicMax(&all->high, range.high);
}

// Each thread encodes a block. A block that cannot be quantized gets a scale of NaN, if its format has such a thing.
template <class Kind>
__global__ void __launch_bounds__(kBlockThreads) encode_blocks(const __grid_constant__ Encoding job) {
  const int64_t blocks = job.target.heads;
  for_each_index(job.rows * blocks, [&](int64_t index) {
    const std::byte* row = job.values.row(index / blocks);
    float values[Kind::kSize];
    U32 worst = 0;
    int worst_at = 0;
    for (int first = 0; first < Kind::kSize; first += kRun) {
      float run[kRun] = {};
      job.values.get_run(row, index % blocks * Kind::kSize + first, run);
      NYB_UNROLL
      for (int i = 0; i < kRun; ++i) {
        values[first + i] = run[i];
        if (magnitude_bits(run[i]) > (worst & 0x7fffffff)) worst = to_bits(run[i]), worst_at = first + i;
      }
    }
    Block<Kind::kGeometry> block{};
    if ((worst & 0x7fffffff) >= Kind::Format::Scale::kTooLargeBits || !fit<typename Kind::Format>(values, block)) {
      job.reporter.report(index * Kind::kSize + worst_at, worst);
      block.halves[0] = 0x7e00;
    }
    Kind::Format::write(block, {job.target.data + index * Kind::Format::kBytes, LaneOffsets(0, 1)});
  });
}

// Chooses the qparams of int4 or int8, with a warp for each group.
__global__ void fit_qparams(const __grid_constant__ Encoding job) {
  const Weights& target = job.target;
  for_each_index(job.rows * target.heads * kWarpLanes, [&](int64_t index) {
    const int64_t row = index / kWarpLanes / target.heads;
    const int64_t group = index / kWarpLanes % target.heads;
    const int64_t first = group * target.coding.group_size;
    const std::byte* values = job.values.row(row);
    KeyRange range;
    for (int64_t column = first + index % kWarpLanes; column < smaller(first + target.coding.group_size, target.k);
         column += kWarpLanes) {
      const float value = job.values.get(values, column);
      extend(range, value);
      if (!Bounds{value, value}.are_small_enough()) job.reporter.report(row * target.k + column, to_bits(value));
    }
    const Bounds bounds = Bounds::of(over_warp(range));
    if (index % kWarpLanes == 0)
      target.put_qparams(target.row(row), group,
                         bounds.are_small_enough() ? bounds.qparams(target.coding) : QParams{NAN, 0});
  });
}

// Computes unsigned codes whatever the type's sign, which put_affine_run then restores.
__global__ void __launch_bounds__(kBlockThreads) encode_affine(const __grid_constant__ Encoding job, Runs runs) {
  const Weights& target = job.target;
  runs.for_each([&](int64_t row, int64_t first) {
    float values[kRun] = {};
    job.values.get_run(job.values.row(row), first, values);
    Run run{};
    target.for_each_column(target.row(row), first, [&](int i, QParams group) {
      const int32_t code = nybble::cuda::Quint8{group.scale == 0 ? 1 : group.scale, target.coding.zero}.quantize(
          values[i] - group.offset);
      run.quads[i / 4] |= smaller<U32>(code, (1U << target.coding.bits) - 1) << i % 4 * 8;
    });
    target.put_affine_run(target.row(row), first, run);
  });
}

// Encodes qint32 or a float type, and reports a value that the float type cannot hold.
__global__ void __launch_bounds__(kBlockThreads) encode_numbers(const __grid_constant__ Encoding job, Runs runs) {
  const View& numbers = job.target.numbers;
  runs.for_each([&](int64_t row, int64_t first) {
    float values[kRun] = {};
    job.values.get_run(job.values.row(row), first, values);
    NYB_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (job.target.format == NYB_QINT32) {
        values[i] = from_bits(nybble::cuda::Qint32{job.target.coding.scale}.quantize(values[i]));
      } else if (magnitude_bits(numbers.widened(numbers.narrowed(values[i]))) >= kInfinityBits) {
        job.reporter.report(row * numbers.columns + first + i, to_bits(values[i]));
      }
    }
    numbers.put_run(numbers.row(row), first, values);
  });
}

__global__ void __launch_bounds__(kBlockThreads) encode_float8(const __grid_constant__ Encoding job, Runs runs) {
  const View& numbers = job.target.numbers;
  runs.for_each([&](int64_t row, int64_t first) {
    float values[kRun] = {};
    job.values.get_run(job.values.row(row), first, values);
    U32 quads[2] = {};
    NYB_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const F8E4M3::Stored stored = F8E4M3::encode(values[i]);
      if (magnitude_bits(F8E4M3::decode(stored)) >= kInfinityBits)
        job.reporter.report(row * numbers.columns + first + i, to_bits(values[i]));
      quads[i / 4] |= U32{stored.lanes[0]} << i % 4 * 8;
    }
    numbers.put_bytes(numbers.row(row), first, quads);
  });
}

}  // namespace

bool has_quantizer(nyb_format format) {
  bool found = true;
  with_block_kind(format, [&](auto kind) { found = kHasQuantizer<typename decltype(kind)::Format>; });
  return found;
}

void extend_range(const Array& values, KeyRange* range, const Queue& queue) {
  constexpr int kRunsPerThread = 16;  // so that the atomics are few
  const Runs runs(values.shape().rows(), values.shape().columns());
  NYBBLE_CUDA_LAUNCH(find_range, (queue.over(divide_up(runs.count, kRunsPerThread))), View::of_rows(values), runs,
                     range);
}

void quantize(const Array& values, const Tensor& target, const Queue& queue) {
  const Shape& shape = values.shape();
  const Encoding job{View::of_rows(values), Weights::of(target), shape.rows(),
                     queue.reporter(Fault::kWeight, shape, target.desc().format->id)};
  const Runs runs(shape.rows(), shape.columns());
  const int64_t heads = job.rows * job.target.heads;
  if (job.target.format == NYB_F8_E4M3) {
    NYBBLE_CUDA_LAUNCH(encode_float8, (queue.over(runs.count)), job, runs);
  } else if (job.target.family == Weights::kNumbers) {
    NYBBLE_CUDA_LAUNCH(encode_numbers, (queue.over(runs.count)), job, runs);
  } else if (job.target.family == Weights::kAffine) {
    if (heads > 0) NYBBLE_CUDA_LAUNCH(fit_qparams, (queue.over(heads * kWarpLanes)), job);
    NYBBLE_CUDA_LAUNCH(encode_affine, (queue.over(runs.count)), job, runs);
  } else {
    with_block_kind(job.target.format, [&](auto kind) {
      if constexpr (kHasQuantizer<typename decltype(kind)::Format>)
        NYBBLE_CUDA_LAUNCH(encode_blocks<decltype(kind)>, (queue.over(heads)), job);
    });
  }
}

}  // namespace nyb::cuda
