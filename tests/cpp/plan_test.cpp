// Plan, workspace and run, on the built-in pool and on the caller's threads.
#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <barrier>
#include <cfenv>
#include <set>
#include <thread>

#include "allocations.hpp"
#include "reference.hpp"

namespace {

using nybble::array;
using nybble::Plan;
using reference::fails;
using reference::same_bits;

constexpr int64_t kN = 150;
constexpr int64_t kK = 1024;

// The parameter is the row count: one phase for 3 rows, and two for 40.
class Planned : public testing::TestWithParam<int64_t> {
 protected:
  // The workspace is misaligned, dirty and not a byte larger than asked for.
  nyb_operands operands_for(const Plan& plan) {
    workspace.assign(plan.workspace_bytes() + 1, std::byte{0xff});
    std::ranges::fill(got, 0);
    return nybble::operands(weights, &input, &output, std::span(workspace).subspan(1));
  }

  bool one_call_is_right() const {
    std::vector<float> mine(got.size());
    nybble::matmul(input, weights, array(mine.data(), {m, kN}));
    return same_bits(mine, want);
  }

  int64_t m = GetParam();
  reference::Matrix matrix{NYB_Q4_K, kN, kK};
  nybble::Tensor weights = nybble::pack(matrix.tensor());
  std::vector<float> x = reference::random_floats(m * kK, 1);
  std::vector<float> want = matrix.multiply(x, NYB_ACTIVATIONS_AUTO);
  std::vector<float> got = std::vector<float>(m * kN);
  nyb_array input = array(x.data(), {m, kK});
  nyb_array output = array(got.data(), {m, kN});
  std::vector<std::byte> workspace;
};

TEST_P(Planned, ARunAllocatesNothing) {
  nybble::set_num_threads(3);
  const int64_t before_planning = allocations_so_far();
  const Plan plan = Plan::matmul(weights.desc(), m);
  const Plan lookup = Plan::gather(weights.desc(), 2);
  const int64_t ids[] = {149, 0};
  std::vector<float> rows(2 * kK);
  const nyb_array id_array = array(ids, {2});
  const nyb_array row_array = array(rows.data(), {2, kK});
  const nyb_operands operands = operands_for(plan);

  const int64_t before_running = allocations_so_far();
  plan.run(operands);
  lookup.run(nybble::operands(weights, &id_array, &row_array, {}));
  EXPECT_EQ(allocations_so_far(), before_running);
  EXPECT_GT(before_running, before_planning);
  EXPECT_TRUE(same_bits(got, want));
  const std::vector<float> decoded = matrix.decode();
  EXPECT_TRUE(same_bits(std::span(rows).first(kK), std::span(decoded).last(kK)));
}

TEST_P(Planned, TheCallersParallelForMayRunTasksInAnyOrder) {
  int32_t most_tasks = 0;
  const auto backwards = [](void* context, int32_t tasks, nyb_task task, void* task_context) {
    *static_cast<int32_t*>(context) = std::max(tasks, *static_cast<int32_t*>(context));
    while (tasks > 0) task(task_context, --tasks);
  };
  const nyb_threads threads{sizeof(nyb_threads), 5, backwards, &most_tasks, nullptr};
  const Plan plan = Plan::matmul(weights.desc(), m, NYB_ACTIVATIONS_AUTO, 2);
  plan.run(operands_for(plan), &threads);
  EXPECT_EQ(most_tasks, 2);
  EXPECT_TRUE(same_bits(got, want));
}

TEST_P(Planned, RunningThreadsTakeShares) {
  const Plan plan = Plan::matmul(weights.desc(), m, NYB_ACTIVATIONS_AUTO, 4);
  EXPECT_EQ(plan.phases(), m == 3 ? 1 : 2);
  for (const int shares : {1, 3, 4, 7}) {
    const nyb_operands operands = operands_for(plan);
    std::barrier barrier(shares);
    std::vector<std::jthread> threads(shares);
    for (int share = 0; share < shares; ++share) {
      threads[share] = std::jthread([&, share] {
        for (int64_t phase = 0; phase < plan.phases(); ++phase) {
          plan.run_share(operands, phase, share, shares);
          barrier.arrive_and_wait();
        }
      });
    }
    threads.clear();
    EXPECT_TRUE(same_bits(got, want)) << shares << " shares";
  }
}

TEST_P(Planned, TheCallersRoundingModeIsNeitherUsedNorLost) {
  std::fesetround(FE_UPWARD);
  EXPECT_TRUE(one_call_is_right());
  const volatile float tiny = 1e-30F;
  const volatile float sum = 1 + tiny;
  std::fesetround(FE_TONEAREST);
  EXPECT_GT(sum, 1);
}

TEST_P(Planned, ConcurrentCallersAllGetTheSameBits) {
  std::vector<std::jthread> callers(4);
  for (auto& caller : callers) {
    caller = std::jthread([&] {
      for (int i = 0; i < 100; ++i) {
        nybble::set_num_threads(1 + i % 5);
        EXPECT_TRUE(one_call_is_right());
      }
    });
  }
}

#ifndef _WIN32
TEST_P(Planned, AForkWhileThePoolIsBusyLeavesTheChildWorking) {
  nybble::set_num_threads(3);
  // Once it is under way it allocates nothing: a sanitizer's allocator may stay locked in the child.
  const Plan plan = Plan::matmul(weights.desc(), m);
  const nyb_operands operands = operands_for(plan);
  std::barrier under_way(2);
  const std::jthread busy([&](const std::stop_token& stop) {
    under_way.arrive_and_wait();
    while (!stop.stop_requested()) plan.run(operands);
  });
  under_way.arrive_and_wait();
  for (int i = 0; i < 20; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      _exit(one_call_is_right() ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
}
#endif

TEST_P(Planned, OperandsThatDoNotFitThePlanAreRefusedUntouched) {
  const Plan plan = Plan::matmul(weights.desc(), m);
  const nyb_operands good = operands_for(plan);
  const auto run_with = [&](auto change) {
    return [&, change] {
      nyb_operands operands = good;
      change(operands);
      plan.run(operands);
    };
  };
  const nybble::Tensor unpacked = matrix.tensor();
  const nyb_array one_row = array(x.data(), {1, kK});
  EXPECT_THAT(run_with([](auto& o) { --o.workspace_bytes; }), fails(NYB_ERROR_VALUE, "this plan needs"));
  EXPECT_THAT(run_with([](auto& o) { o.workspace = nullptr; }), fails(NYB_ERROR_VALUE, "NULL"));
  EXPECT_THAT(run_with([&](auto& o) { o.workspace = got.data(); }), fails(NYB_ERROR_VALUE, "overlaps the workspace"));
  EXPECT_THAT(run_with([&](auto& o) { o.weights = unpacked.get(); }), fails(NYB_ERROR_VALUE, "is for packed q4_k"));
  EXPECT_THAT(run_with([&](auto& o) { o.input = &one_row; }), fails(NYB_ERROR_VALUE, "out has shape"));
  const nyb_array elsewhere = array(x.data(), NYB_F32, {good.input->shape[0], kK}, NYB_CUDA + 1);
  EXPECT_THAT(run_with([&](auto& o) { o.input = &elsewhere; }), fails(NYB_ERROR_VALUE, "x is on cuda:1"));
  EXPECT_THAT([&] { plan.run_share(good, 2, 0, 1); }, fails(NYB_ERROR_INDEX, "no phase 2"));
  EXPECT_THAT([&] { plan.run_share(good, 0, 3, 3); }, fails(NYB_ERROR_INDEX, "no share 3"));
  EXPECT_THAT(got, testing::Each(0));
}

INSTANTIATE_TEST_SUITE_P(Rows, Planned, testing::Values(3, 40));

TEST(Workspace, DoesNotGrowWithTheRows) {
  const nyb_tensor_desc desc = nybble::describe(NYB_Q4_0, {4096, 4096}, NYB_LAYOUT_PACKED);
  const nyb_tensor_desc experts = nybble::describe(NYB_Q4_0, {8, 4096, 256}, NYB_LAYOUT_PACKED);
  const size_t promised = (16 << 20) + 16 * (256 << 10);
  for (const int64_t rows : {int64_t{10'000}, int64_t{1} << 40}) {
    for (const nyb_activations mode : {NYB_ACTIVATIONS_AUTO, NYB_ACTIVATIONS_INT8, NYB_ACTIVATIONS_INT16}) {
      EXPECT_LE(Plan::matmul(desc, rows, mode, 16).workspace_bytes(), promised);
      EXPECT_LE(Plan::expert_matmul(experts, rows, NYB_OUT_OF_RANGE_ZERO, mode, 16).workspace_bytes(), promised);
    }
  }
  const nyb_tensor_desc short_rows = nybble::describe(NYB_F32, {4096, 2});
  EXPECT_LT(Plan::matmul(short_rows, 8192, NYB_ACTIVATIONS_AUTO, 64).workspace_bytes(), 24U << 20);
}

TEST(NamedKernel, EachIsDescribedUnderANameOfItsOwn) {
  const std::vector<nyb_kernel_info> all = nybble::kernels(NYB_CPU);
  ASSERT_FALSE(all.empty());
  std::set<std::string> names;
  for (const nyb_kernel_info& kernel : all) {
    EXPECT_TRUE(names.insert(kernel.name).second) << kernel.name;
    EXPECT_STRNE(kernel.purpose, "");
    EXPECT_GT(kernel.tile_rows, 0);
    EXPECT_GT(kernel.tile_outputs, 0);
  }
}

TEST(NamedKernel, EveryKindOfProductNamesOneFromTheTable) {
  std::set<std::string> names;
  for (const nyb_kernel_info& kernel : nybble::kernels(NYB_CPU)) names.insert(kernel.name);
  const nyb_tensor_desc matrix = nybble::describe(NYB_Q4_K, {kN, kK}, NYB_LAYOUT_PACKED);
  const nyb_tensor_desc stack = nybble::describe(NYB_Q4_K, {4, kN, kK}, NYB_LAYOUT_PACKED);
  nyb_tensor_desc exact = nybble::describe(NYB_QINT8, {kN, kK});
  exact.scale = 1;
  for (const int64_t rows : {0, 1, 512}) {
    for (const nyb_kernel_info& kernel :
         {Plan::matmul(matrix, rows).kernel(NYB_F32), Plan::matmul(matrix, rows).kernel(NYB_BF16),
          Plan::grouped_matmul(stack, rows, NYB_GROUP_SIZES).kernel(), Plan::expert_matmul(stack, rows).kernel(),
          Plan::matmul_list({matrix, matrix}, rows).kernel(),
          Plan::matmul(exact, rows, NYB_ACTIVATIONS_EXACT).kernel(NYB_QUINT8)}) {
      EXPECT_THAT(names, testing::Contains(kernel.name)) << rows << " rows";
    }
  }
  EXPECT_STRNE(Plan::matmul(matrix, 1).kernel().name, Plan::matmul(matrix, 512).kernel().name);
}

TEST(NamedKernel, AQuestionThatHasNoAnswerIsRefused) {
  nyb_tensor_desc desc = nybble::describe(NYB_QINT8, {kN, kK});
  desc.scale = 1;
  const Plan plan = Plan::matmul(desc, 1);
  EXPECT_THAT([&] { Plan::gather(desc, 1).kernel(); }, fails(NYB_ERROR_VALUE, "gather"));
  EXPECT_THAT([&] { Plan::matmul_list({}, 0).kernel(); }, fails(NYB_ERROR_VALUE, "empty list"));
  EXPECT_THAT([&] { plan.kernel(NYB_QINT8); }, fails(NYB_ERROR_TYPE, "x has type qint8; this plan takes f32"));
  EXPECT_THAT([&] { plan.kernel(999); }, fails(NYB_ERROR_VALUE, "type number 999"));
  EXPECT_THAT([&] { Plan::matmul(desc, 1, NYB_ACTIVATIONS_EXACT).kernel(NYB_F32); },
              fails(NYB_ERROR_TYPE, "x has type f32; this plan takes quint8"));
  EXPECT_THAT([&] { nybble::kernels(7); }, fails(NYB_ERROR_VALUE, "unknown device 7"));

  nyb_kernel_info info{};
  EXPECT_THAT([&] { nybble::check(nyb_plan_kernel(plan.get(), NYB_F32, &info)); },
              fails(NYB_ERROR_VALUE, "struct_size is 0"));
  info.struct_size = sizeof(info);
  EXPECT_THAT([&] { nybble::check(nyb_plan_kernel(nullptr, NYB_F32, &info)); }, fails(NYB_ERROR_VALUE, "plan is NULL"));
  EXPECT_THAT([&] { nybble::check(nyb_kernel_count(NYB_CPU, nullptr)); }, fails(NYB_ERROR_VALUE, "count is NULL"));
  EXPECT_THAT([&] { nybble::check(nyb_kernel_at(NYB_CPU, 0, nullptr)); }, fails(NYB_ERROR_VALUE, "info is NULL"));
  EXPECT_THAT([&] { nybble::check(nyb_kernel_at(NYB_CPU, nybble::kernels().size(), &info)); },
              fails(NYB_ERROR_INDEX, "there is no kernel"));
}

}  // namespace
