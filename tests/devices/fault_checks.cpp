// Bad data that only the device sees, and operands that are somewhere else.
#include "harness.hpp"

namespace checks {
namespace {

CHECK_CASE(faults, a_bad_id_gives_zeros_and_a_later_error) {
  const nybble::Tensor stack = placed(random_weights(kind_of(NYB_Q4_0), {2, 32, 32}));
  const OnDevice ids(Values::of_integers({1, 40}, {1, 2}));
  const OnDevice x(Values::normal({1, 32}));
  for (const bool experts : {false, true}) {
    const OnDevice out(Values(NYB_F32, {1, 2, 32}));
    experts ? nybble::expert_matmul(x.array(), stack, ids.array(), out.array())
            : nybble::gather(stack[0], ids.array(), out.array());
    expect_error(NYB_ERROR_INDEX,
                 text("the id at index [0, 1] is 40; it must be at least 0 and below the ",
                      experts ? "expert count, 2" : "row count, 32"),
                 [] {});
    const std::vector<float> got = out.fetch().floats();
    expect(std::vector(got.begin() + 32, got.end()) == std::vector<float>(32) && std::abs(got[3]) < 100,
           "the rows are wrong");
  }
}

CHECK_CASE(faults, bad_groups_write_nothing) {
  const nybble::Tensor stack = placed(random_weights(kind_of(NYB_Q4_0), {3, 8, 32}));
  const OnDevice x(Values::normal({4, 32}));
  const Values before(NYB_F32, {4, 8});
  const OnDevice out(before);
  const auto attempt = [&](const std::vector<int64_t>& groups, nyb_grouping grouping, const char* words) {
    nybble::grouped_matmul(x.array(), stack, OnDevice(Values::of_integers(groups, {3})).array(), grouping, out.array());
    expect_error(NYB_ERROR_VALUE, words, [] {});
    expect_same(out.fetch(), before, words);
  };
  attempt({1, 1, 1}, NYB_GROUP_SIZES, "the groups add up to 3 rows, but x has 4");
  attempt({4, 4, 0}, NYB_GROUP_SIZES,
          is_cuda() ? "the groups add up to 8 rows, but x has 4" : "group 1 has the size or end 4");
  attempt({3, -1, 2}, NYB_GROUP_SIZES, "group 1 has the size or end -1");
  attempt({3, 2, 4}, NYB_GROUP_ENDS, "group 1 has the size or end 2");
  attempt({0, 0, INT64_MAX}, NYB_GROUP_ENDS, "group 2 has the size or end 9223372036854775807");
}

CHECK_CASE(faults, operands_elsewhere) {
  const nybble::Tensor rows = random_weights(kind_of(NYB_Q4_0), {8, 32});
  const nybble::Tensor weights = placed(rows);
  const Values x = Values::normal({1, 32});
  const Values out(NYB_F32, {1, 8});
  expect_error(NYB_ERROR_VALUE, text("x is on ", nybble::device_name(kDevice), ", but this operation runs on cpu"),
               [&] { nybble::matmul(OnDevice(x).array(), rows, out.array()); });
  const nyb_array input = x.array();
  const OnDevice placed_out(out);
  expect_error(NYB_ERROR_VALUE, text("x is on cpu, but this operation runs on ", nybble::device_name(kDevice)), [&] {
    nybble::Plan::matmul(weights.desc(), 1).run(nybble::operands(weights, &input, &placed_out.array(), {}));
  });
  nybble::matmul(x.array(), weights, out.array());
  expect_close(out, product_on_cpu(x, rows), "arrays on the CPU");
}

}  // namespace
}  // namespace checks
