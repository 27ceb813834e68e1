// The product of a band of rows with one matrix of weights. Which bands and outputs a thread takes is matmul.cpp's job.
#pragma once

#include "backends/cpu/kernels.hpp"
#include "backends/cpu/routing.hpp"

namespace nyb::cpu {

// The rows (planes counted) that pass over one unpacking of a strip.
constexpr int64_t kPassRows = 256;

// A band with what it is multiplied by.
struct BandWork {
  const Operands& operands;
  const Routing& routing;
  Band band;
  int64_t matrix;          // of the weights, and so the row of the bias
  std::byte* activations;  // as [chunk][row][plane], so that a pass over a chunk reads them in order
};

// For weights of one description.
class Multiplier {
 public:
  Multiplier(const TensorDesc& weights, nyb_activations activations);

  int64_t n() const { return n_; }
  int64_t k() const { return steps_.k; }
  int64_t chunks() const { return steps_.chunks(); }
  int planes() const { return planes_; }
  // What one row takes of the workspace.
  int64_t activation_bytes() const { return checked_product(chunks() * planes_, product_.chunk_bytes); }
  int64_t sum_bytes() const {
    return kStripOutputs * (exact_ ? int64_t{sizeof(int64_t)} : planes_ * int64_t{sizeof(float)});
  }

  // The activations at one of the band's places.
  void prepare(const BandWork& work, int64_t place, Range chunks) const;
  // `outputs` starts at a panel.
  std::optional<Fault> multiply(const BandWork& work, Range outputs, std::byte* sums) const;

 private:
  void finish(const BandWork& work, Range outputs, float* sums) const;
  std::optional<Fault> finish_exact(const BandWork& work, Range outputs, const int64_t* sums) const;

  const Product& product_;
  Steps steps_;
  int64_t n_;
  int weight_zero_;
  int planes_;
  bool exact_;
};

}  // namespace nyb::cpu
