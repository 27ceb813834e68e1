// Each allocation of each call fails in turn. The call must say so, keep nothing, and work when it is tried again.
#ifdef __linux__
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <functional>

#include "allocations.hpp"
#include "reference.hpp"
#include "scratch_folder.hpp"
#include "system_calls.hpp"

namespace {

using nybble::array;
using nybble::describe;
using nybble::Tensor;
using testing::AnyOf;
using testing::HasSubstr;

constexpr int64_t kG = 2;
constexpr int64_t kM = 40;
constexpr int64_t kN = 32;
constexpr int64_t kK = 256;

int64_t files_in(const std::filesystem::path& folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

// Makes a handle and destroys it.
template <class Handle, class... Parameters>
nyb_status made(void (*destroy)(Handle*), nyb_status (*create)(Parameters...), auto... arguments) {
  Handle* handle = nullptr;
  const nyb_status status = create(arguments..., &handle);
  destroy(handle);
  return status;
}

class Shortages : public ScratchFolder {
 protected:
  // What `call` leaves in `out` must be the same after every refusal.
  void starve(const char* name, const std::function<nyb_status()>& call, nyb_status expected = NYB_OK) {
    SCOPED_TRACE(name);
    ASSERT_EQ(call(), expected) << nyb_last_error();
    const std::vector<float> want = out;
    const std::string refusal = nyb_last_error();
    for (const bool lasting : {false, true}) {
      for (int64_t first = 0, struck = 1; struck != 0; ++first) {
        const int64_t files = files_in(folder) + open_files();
        const int64_t live = live_allocations();
        nyb_status status = NYB_OK;
        {
          const Shortage shortage(first, lasting);
          status = call();
          struck = int64_t{Shortage::has_struck()};
        }
        const int64_t kept = live_allocations() - live;
        ASSERT_EQ(kept, 0) << "request " << first;
        ASSERT_EQ(files_in(folder) + open_files(), files) << "request " << first;
        if (struck != 0) {
          ASSERT_EQ(status, NYB_ERROR_MEMORY) << "request " << first << ": " << nyb_last_error();
          ASSERT_THAT(nyb_last_error(), AnyOf(HasSubstr("out of memory"), HasSubstr("annot allocate")));
          status = call();
        }
        ASSERT_EQ(status, expected);
        ASSERT_TRUE(reference::same_bits(out, want));
        ASSERT_TRUE(expected == NYB_OK || nyb_last_error() == refusal);
      }
    }
  }

  std::vector<float> values = reference::random_floats(kG * kM * kK, 1);
  std::vector<float> out = std::vector<float>(kG * kM * kK);
  nyb_array x = array(values.data(), {kM, kK});
  nyb_array y = array(out.data(), {kM, kN});
  nyb_array floats = array(values.data(), {kN, kK});
  nyb_array decoded = array(out.data(), {kN, kK});
  Tensor matrix = nybble::quantize(floats, NYB_Q4_K);
  Tensor stack = nybble::quantize(array(values.data(), {kG, kN, kK}), NYB_Q4_0);
};

#define STARVE(call, ...) starve(#call, [&] { return call; } __VA_OPT__(, ) __VA_ARGS__)

TEST_F(Shortages, InMakingTensors) {
  std::vector<std::byte> room(matrix.bytes().size());
  const nyb_tensor_desc desc = matrix.desc();
  const nyb_tensor_desc mapped = describe(NYB_Q4_K, {1024, 4096}, NYB_LAYOUT_PACKED);
  for (const nyb_tensor_desc* each : {&desc, &mapped}) {
    STARVE(made(nyb_tensor_destroy, nyb_tensor_create, each));
    STARVE(made(nyb_tensor_destroy, nyb_tensor_zeros, each, nullptr));
  }
  STARVE(made(nyb_tensor_destroy, nyb_tensor_wrap, &desc, room.data(), room.size()));
  STARVE(made(nyb_tensor_destroy, nyb_tensor_wrap_const, &desc, room.data(), room.size()));
  STARVE(made(nyb_tensor_destroy, nyb_tensor_wrap_array, &x));
  STARVE(made(nyb_tensor_destroy, nyb_tensor_slice, matrix.get(), 8, 8));
  STARVE(made(nyb_tensor_destroy, nyb_tensor_index, stack.get(), 1));
}

TEST_F(Shortages, InQuantizingAndCopyingEveryKind) {
  const std::vector<float> ones(kK, 1);
  const std::vector<int32_t> rows(kN, 3);
  const nyb_array importance = array(ones.data(), {kK});
  const nyb_array picked = array(rows.data(), {kN});
  for (const nyb_tensor_desc& kind : reference::all_kinds()) {
    const Tensor source = reference::quantized(floats, kind);
    const Tensor halves[] = {source.slice(0, kN / 2), source.slice(kN / 2, kN / 2)};
    const nyb_tensor* parts[] = {halves[0].get(), halves[1].get()};
    const nyb_family family = nybble::format_info(kind.format).family;
    const bool searches = family == NYB_FAMILY_BLOCKS || family == NYB_FAMILY_GROUPS;
    const nyb_quantize_options options{
        sizeof(options), NYB_METHOD_FAST, 0, searches ? &importance : nullptr, {}, {}, {}, {}};
    for (const nyb_layout layout : reference::layouts_of(source.desc())) {
      Tensor target = source.to_layout(layout);
      const auto then_decode = [&](nyb_status status) {
        return status != NYB_OK ? status : nyb_dequantize(target.get(), &decoded, nullptr);
      };
      double error = 0;
      STARVE(then_decode(nyb_quantize(&floats, target.get(), &options, nullptr)));
      STARVE(then_decode(nyb_tensor_copy(source.get(), target.get(), nullptr)));
      STARVE(then_decode(nyb_tensor_take(source.get(), &picked, target.get(), nullptr)));
      STARVE(then_decode(nyb_tensor_join(parts, 2, target.get(), nullptr)));
      STARVE(nyb_relative_error(target.get(), &floats, nullptr, &error));
      STARVE(nyb_matmul(&x, target.get(), nullptr, NYB_ACTIVATIONS_AUTO, &y, nullptr));
      STARVE(nyb_gather(target.get(), &picked, NYB_OUT_OF_RANGE_ERROR, &decoded, nullptr));
    }
  }
}

TEST_F(Shortages, InQuantizingWithFeedback) {
  std::vector<float> identity(kK * kK);
  std::vector<int32_t> columns(kK);
  for (int32_t i = 0; i < kK; ++i) {
    identity[i * kK + i] = 1;
    columns[i] = i;
  }
  const nyb_array feedback = array(identity.data(), {kK, kK});
  const nyb_array order = array(columns.data(), {kK});
  const nyb_quantize_options options{sizeof(options), NYB_METHOD_BEST, 0, nullptr, &feedback, &order, {}, {}};
  STARVE(nyb_quantize(&floats, matrix.get(), &options, nullptr));
}

TEST_F(Shortages, InExchangingWithOtherPrograms) {
  Tensor groups = nybble::pack(nybble::quantize(floats, NYB_INT4));
  const auto [tile_bytes, entries] = nybble::mnn_sizes(groups.desc());
  std::vector<int8_t> bytes(kN * kK);
  const nyb_array codes = array(bytes.data(), {kN, kK});
  const nyb_array scale = array(out.data(), {kN, kK / 128});
  const nyb_array tiles = array(bytes.data(), {tile_bytes});
  const nyb_array table = array(out.data(), {entries});
  float coef = 0;
  STARVE(nyb_to_affine(groups.get(), &codes, &scale, nullptr, nullptr));
  STARVE(nyb_from_affine(&codes, &scale, nullptr, groups.get(), nullptr));
  STARVE(nyb_to_mnn(groups.get(), &tiles, &table, nullptr, &coef));
  STARVE(nyb_from_mnn(&tiles, &table, coef, groups.get(), nullptr));
}

TEST_F(Shortages, InOperations) {
  const int32_t sizes[] = {kM - 3, 3};
  const std::vector<int32_t> chosen(kM, 1);
  const nyb_array groups = array(sizes, {kG});
  const nyb_array ids = array(chosen.data(), {kM, 1});
  const nyb_array routed = array(out.data(), {kM, 1, kN});
  const Tensor exact_x = nybble::quantize(x, NYB_QINT8);
  const Tensor exact_w = nybble::quantize(floats, NYB_QUINT4);
  nyb_tensor_desc scaled = exact_w.desc();
  STARVE(nyb_grouped_matmul(&x, stack.get(), &groups, NYB_GROUP_SIZES, nullptr, NYB_ACTIVATIONS_INT16, &y, nullptr));
  STARVE(nyb_expert_matmul(&x, stack.get(), &ids, NYB_OUT_OF_RANGE_ZERO, nullptr, NYB_ACTIVATIONS_FLOAT, &routed,
                           nullptr));
  STARVE(nyb_exact_matmul(exact_x.get(), exact_w.get(), nullptr, &y, nullptr));
  STARVE(nyb_unary(NYB_RELU, &floats, &decoded, nullptr));
  STARVE(nyb_choose_scale(&floats, NYB_CHOOSE_SCALE, nullptr, &scaled));
}

TEST_F(Shortages, InPlans) {
  const nyb_tensor_desc one = matrix.desc();
  const nyb_tensor_desc several = stack.desc();
  const nyb_tensor_desc* list[] = {&one, &one};
  STARVE(made(nyb_plan_destroy, nyb_plan_matmul, &one, kM, NYB_ACTIVATIONS_AUTO, 0));
  STARVE(made(nyb_plan_destroy, nyb_plan_gather, &one, kM, NYB_OUT_OF_RANGE_ERROR, 0));
  STARVE(made(nyb_plan_destroy, nyb_plan_grouped_matmul, &several, kM, NYB_GROUP_ENDS, NYB_ACTIVATIONS_AUTO, 0));
  STARVE(made(nyb_plan_destroy, nyb_plan_expert_matmul, &several, kM, NYB_OUT_OF_RANGE_SKIP, NYB_ACTIVATIONS_AUTO, 0));
  STARVE(made(nyb_plan_destroy, nyb_plan_matmul_list, list, size_t{2}, kM, NYB_ACTIVATIONS_AUTO, 0));
  const nybble::Plan plan = nybble::Plan::matmul(one, kM);
  const nyb_operands operands = nybble::operands(matrix, &x, &y, {});
  STARVE(nyb_run_once(plan.get(), &operands, nullptr));
}

TEST_F(Shortages, InListingDevices) {
  nyb_device device = NYB_CUDA;
  const char* name = nullptr;
  STARVE(nyb_device_count() > 0 ? NYB_OK : NYB_ERROR_MEMORY);
  STARVE(nyb_device_at(0, &device));
  STARVE(nyb_device_name(device, &name));
  STARVE(nyb_device_from_name("no device has so long a name", &device), NYB_ERROR_VALUE);
}

TEST_F(Shortages, InMeasuringTheCeilings) {
#ifndef __linux__
  GTEST_SKIP() << "it takes only a mapping, which these tests can refuse on Linux alone";
#endif
  nyb_ceilings ceilings{sizeof(ceilings), 0, 0};
  const Shortage shortage(0, true);
  EXPECT_EQ(nyb_measure_ceilings(nullptr, &ceilings), NYB_ERROR_MEMORY);
}

TEST_F(Shortages, InOpeningShards) {
  std::string path;
  for (const uint8_t number : {0, 1}) {
    const uint8_t count = 2;
    path = (folder / ("m-0000" + std::to_string(number + 1) + "-of-00002.gguf")).string();
    nybble::GgufWriter writer(path);
    writer.add_metadata({sizeof(nyb_metadata), {"split.no", 8}, NYB_VALUE_U8, 0, 1, &number});
    writer.add_metadata({sizeof(nyb_metadata), {"split.count", 11}, NYB_VALUE_U8, 0, 1, &count});
    writer.commit();
  }
  ASSERT_EQ(nybble::GgufFile(path).shard_count(), 2);
  STARVE(made(nyb_gguf_close, nyb_gguf_open, path.c_str()));
}

TEST_F(Shortages, InWordingARefusal) {
  nyb_format format = 0;
  const nyb_tensor_desc ragged = describe(NYB_Q4_K, {4, 896});
  const std::string missing = (folder / "missing.gguf").string();
  STARVE(nyb_format_from_name("a format with a long name", &format), NYB_ERROR_VALUE);
  STARVE(made(nyb_tensor_destroy, nyb_tensor_create, &ragged), NYB_ERROR_VALUE);
  STARVE(nyb_matmul(&y, matrix.get(), nullptr, NYB_ACTIVATIONS_AUTO, &y, nullptr), NYB_ERROR_VALUE);
  STARVE(made(nyb_gguf_close, nyb_gguf_open, missing.c_str()), NYB_ERROR_IO);
  values[5] = NAN;
  STARVE(nyb_quantize(&floats, matrix.get(), nullptr, nullptr), NYB_ERROR_VALUE);
}

TEST_F(Shortages, InWritingAndReadingAFile) {
  const std::string path = write("model.gguf", "old").string();
  const Tensor packed = nybble::pack(matrix);
  const nyb_tensor_desc desc = packed.desc();
  const nyb_string words[] = {{"a word of some length", 21}, {"", 0}};
  const nyb_metadata entry{sizeof(entry), {"a key that is not short", 23}, NYB_VALUE_STRING, 1, 2, words};
  const std::function<nyb_status()> save = [&] {
    nyb_gguf_writer* writer = nullptr;
    nyb_status status = nyb_gguf_writer_create(path.c_str(), &writer);
    if (status == NYB_OK) status = nyb_gguf_writer_add_metadata(writer, &entry);
    if (status == NYB_OK) status = nyb_gguf_writer_declare(writer, words[0], &desc);
    if (status == NYB_OK) status = nyb_gguf_writer_write(writer, packed.get());
    if (status == NYB_OK) status = nyb_gguf_writer_commit(writer);
    nyb_gguf_writer_destroy(writer);
    return status;
  };
  const auto saves_without = [&](int64_t request) {
    const Shortage shortage(request, false);
    return save() == NYB_OK;
  };
  for (int64_t request = 0; !saves_without(request); ++request) ASSERT_EQ(std::filesystem::file_size(path), 3);
  STARVE(save());
  STARVE(made(nyb_gguf_close, nyb_gguf_open, path.c_str()));
  const nybble::GgufFile file(path);
  STARVE(made(nyb_tensor_destroy, nyb_gguf_tensor, file.get(), size_t{0}));
  EXPECT_TRUE(std::ranges::equal(file.tensor(0).bytes(), matrix.bytes()));
}

#ifdef __linux__
// The child of a fork has no pool yet. Where a thread is refused, the others do its work.
TEST_F(Shortages, InStartingThePoolAfterAFork) {
  nybble::set_num_threads(3);
  const nyb_array all = array(values.data(), {kG * kM, kK});
  const Tensor weights = nybble::quantize(all, NYB_Q8_0);
  const nyb_array product = array(out.data(), {kG * kM, kG * kM});
  const auto multiply = [&] {
    return nyb_matmul(&all, weights.get(), nullptr, NYB_ACTIVATIONS_FLOAT, &product, nullptr);
  };
  ASSERT_EQ(multiply(), NYB_OK);
  const std::vector<float> want = out;
  enum Outcome { kUnharmed, kRefused, kCoped, kWrong };
  int coped = 0;
  int refusals = 0;
  for (int64_t first = 0, outcome = kRefused; outcome != kUnharmed; ++first) {
    if (fork() == 0) {
      std::ranges::fill(out, 0);
      const Shortage shortage(first, false);
      const nyb_status status = multiply();
      const bool right = (status == NYB_OK || (status == NYB_ERROR_MEMORY && multiply() == NYB_OK)) && out == want;
      _exit(!right ? kWrong : status != NYB_OK ? kRefused : Shortage::has_struck() ? kCoped : kUnharmed);
    }
    int status = 0;
    wait(&status);
    ASSERT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) < kWrong) << "request " << first;
    outcome = WEXITSTATUS(status);
    refusals += outcome == kRefused ? 1 : 0;
    coped += outcome == kCoped ? 1 : 0;
  }
  EXPECT_GT(coped, 0);
  EXPECT_GT(refusals, 0);
}
#endif

}  // namespace
