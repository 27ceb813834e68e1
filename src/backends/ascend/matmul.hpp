// A dense or grouped product as launches on one stream, so that cores never have to wait for one another:
//   1. check the groups;  2. make x contiguous, if it is not;  then, for each slab of outputs,
//   3. decode a group's weights to f32 and multiply, group by group;  4. add the bias and store.
// Weights that are contiguous and of x's type go to the cube cores as they are, with all groups in one launch.
#pragma once

#include <vector>

#include "backends/ascend/operations.hpp"
#include "backends/ascend/tiling.hpp"
#include "backends/schedule.hpp"
#include "backends/trial.hpp"

namespace nyb::ascend {

class Product {
 public:
  // Refuses what this back end does not multiply.
  Product(const TensorDesc& weights, const MatmulSpec& spec, const Chip& chip);

  const TensorDesc& weights() const { return weights_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }
  void run(const Operands& operands, std::byte* workspace, const Queue& queue) const;

 private:
  int64_t reserve(int64_t bytes);
  void multiply(const Operands& operands, ProductJob job, Range outputs, bool direct, std::byte* workspace,
                const Queue& queue) const;
  void finish(const Operands& operands, Range outputs, std::byte* workspace, const Queue& queue) const;

  TensorDesc weights_;
  Routing routing_;
  bool exact_;
  int64_t groups_;
  int64_t cube_cores_;
  int64_t slab_outputs_ = 0;
  AscendC::tiling::TCubeTiling direct_tiling_{};   // in the weights' own type
  AscendC::tiling::TCubeTiling decoded_tiling_{};  // in f32
  // The workspace starts with CANN's own. These are bytes from its start.
  int64_t workspace_bytes_ = 0;
  int64_t starts_at_ = 0;
  int64_t x_at_ = 0;
  int64_t slab_at_ = 0;
  int64_t sums_at_ = 0;
};

// As Device::trials_for.
std::vector<Trial> product_trials(const MatmulSpec& spec);

}  // namespace nyb::ascend
