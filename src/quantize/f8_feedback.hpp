// Error feedback for f8_e4m3. feedback.hpp explains the loss. With no scale to choose, each column just takes the
// number nearest to its target.
#pragma once

#include "formats/f8_e4m3.hpp"
#include "quantize/feedback.hpp"

namespace nyb::NYB_TARGET {

// Quantizes the chunk for the rows from `lane` on.
NYB_FUNCTION inline void feed_f8(const FeedbackChunk& job, int lane) {
  F32 errors[kFeedbackColumns];
  for (int j = 0; j < job.count; ++j) {
    const float* factor = job.triangle + j * job.triangle_stride;
    F32 sum = vector_at(job.carried + j * job.width + lane);
    for (int i = 0; i < j; ++i) sum = fma(splat(factor[i]), errors[i], sum);
    const F32 value = vector_at(job.columns + j * job.width + lane);
    const F32 target = fma(sum, splat(1 / factor[j]), value);
    const F8E4M3::Stored stored = F8E4M3::encode(clamp(target, -F8E4M3::kLargest, F8E4M3::kLargest));
    vector_at(job.columns + j * job.width + lane) = errors[j] = value - F8E4M3::decode(stored);
    store_lanes(job.blocks + job.order[j], LaneOffsets(job.row_bytes, job.rows, lane), stored);
  }
}

}  // namespace nyb::NYB_TARGET
