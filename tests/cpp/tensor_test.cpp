// Views, joins, and other programs' forms, as a C++ caller reaches them.
#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <optional>

#include "reference.hpp"

namespace {

using nybble::array;
using nybble::Tensor;
using reference::fails;
using reference::Matrix;
using testing::ElementsAre;

std::vector<uint8_t> rows_bytes(const Tensor& tensor) { return Matrix(tensor.to_layout(NYB_LAYOUT_ROWS)).bytes; }

TEST(Views, ShareMemoryAndKeepItAlive) {
  const Matrix part(NYB_Q4_K, 8, 256);
  std::optional whole = Tensor::zeros(nybble::describe(NYB_Q4_K, {24, 256}, NYB_LAYOUT_X8));
  Tensor middle = whole->slice(8, 8);
  middle.copy_from(part.tensor());
  std::vector<uint8_t> want(24 * 144);
  std::ranges::copy(part.bytes, want.begin() + 8 * 144);
  EXPECT_EQ(rows_bytes(*whole), want);
  EXPECT_THAT([&] { whole->slice(4, 8); }, fails(NYB_ERROR_VALUE, "interleaves 8 rows"));
  EXPECT_THAT([&] { whole->slice(16, 16); }, fails(NYB_ERROR_INDEX, "does not lie within"));
  EXPECT_THAT([&] { whole->slice(8, INT64_MAX); }, fails(NYB_ERROR_INDEX, "does not lie within"));
  whole.reset();
  EXPECT_EQ(rows_bytes(middle), part.bytes);
  EXPECT_THAT([&] { part.tensor().slice(0, 8).copy_from(middle); }, fails(NYB_ERROR_VALUE, "read-only"));
}

#ifdef __linux__
// The share of a tensor's pages that have been touched.
double touched_share(const Tensor& tensor) {
  const std::span<const std::byte> bytes = tensor.bytes();
  std::vector<unsigned char> pages((bytes.size() - 1) / sysconf(_SC_PAGESIZE) + 1);
  EXPECT_EQ(mincore(const_cast<std::byte*>(bytes.data()), bytes.size(), pages.data()), 0);
  const auto touched = std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; });
  return static_cast<double>(touched) / static_cast<double>(pages.size());
}

// A page lies on the NUMA node of the thread that touches it first.
TEST(Copies, LeaveAnEqualShareOfThePagesForEachThreadToTouchFirst) {
  struct Watch {
    Tensor target;
    std::vector<double> touched_before_task;
  };
  const auto one_by_one = [](void* context, int32_t tasks, nyb_task task, void* task_context) {
    auto& watch = *static_cast<Watch*>(context);
    for (int32_t i = 0; i < tasks; ++i) {
      watch.touched_before_task.push_back(touched_share(watch.target));
      task(task_context, i);
    }
  };
  const Tensor source = Tensor::zeros(nybble::describe(NYB_Q8_0, {6, 1024, 4096}));
  for (const nyb_layout layout : {NYB_LAYOUT_ROWS, NYB_LAYOUT_PACKED}) {
    Watch watch{Tensor(nybble::describe(NYB_Q8_0, {6, 1024, 4096}, layout)), {}};
    if (touched_share(watch.target) == 1) GTEST_SKIP() << "this system calls every page resident";
    const nyb_threads threads{sizeof(nyb_threads), 3, one_by_one, &watch, nullptr};
    watch.target.copy_from(source, &threads);
    const auto about = [](double share) { return testing::DoubleNear(share, 0.08); };  // a huge page
    EXPECT_THAT(watch.touched_before_task, ElementsAre(0, about(1. / 3), about(2. / 3)));
  }
}
#endif

TEST(Joins, MoveWholeRows) {
  const Matrix matrix(NYB_Q5_0, 6, 64);
  const Tensor all = matrix.tensor();
  const Tensor front = nybble::pack(all.slice(0, 3));
  const Tensor back = all.slice(3, 3);
  EXPECT_EQ(rows_bytes(nybble::concatenate({&front, &back})), matrix.bytes);
  const Tensor stacked = nybble::stack({&back, &front});
  const int32_t order[] = {-1, 0};
  EXPECT_EQ(rows_bytes(nybble::take(stacked, array(order, {2}))), matrix.bytes);

  Tensor small(nybble::describe(NYB_Q5_0, {5, 64}));
  const nyb_tensor* sources[] = {front.get(), back.get()};
  EXPECT_THAT([&] { nybble::check(nyb_tensor_join(sources, 2, small.get(), nullptr)); },
              fails(NYB_ERROR_VALUE, "shape must be [6, 64]"));
}

TEST(Affine, ArraysAndMnnTiles) {
  const int8_t codes[] = {-8, 7, 1, 2, 3, -4};
  const float scales[] = {1, 2, 3, 4};
  const float offsets[] = {10, 20, 30, 40};
  nyb_tensor_desc desc = nybble::describe(NYB_INT4, {2, 3}, NYB_LAYOUT_PACKED);
  desc.group_size = 2;
  desc.asymmetric = 1;
  Tensor tensor(desc);
  const nyb_array offset_array = array(offsets, {2, 2});
  EXPECT_THAT(
      [&] {
        nybble::from_affine({array(codes, {2, 3}), array(scales, {2, 2})}, tensor);
      },
      fails(NYB_ERROR_VALUE, "needs offsets"));
  nybble::from_affine({array(codes, {2, 3}), array(scales, {2, 2}), &offset_array}, tensor);

  const nybble::MnnSizes sizes = nybble::mnn_sizes(desc);
  std::vector<int8_t> tiles(sizes.tile_bytes, -1);
  std::vector<float> table(sizes.table_entries, -1);
  const nyb_array mnn[] = {array(tiles.data(), {sizes.tile_bytes}), array(table.data(), {sizes.table_entries})};
  EXPECT_EQ(nybble::to_mnn(tensor, mnn[0], mnn[1]), 1);
  EXPECT_THAT(std::vector<uint8_t>(tiles.begin(), tiles.end()),
              ElementsAre(0x0a, 0, 0, 0, 0xfb, 0, 0, 0, 0x94, 0, 0, 0, 0, 0, 0, 0));
  EXPECT_THAT(table, ElementsAre(1, 2, 3, 6, 0, 0, 0, 0, 2, 4, 4, 8, 0, 0, 0, 0));

  EXPECT_THAT([&] { nybble::from_mnn(mnn[0], mnn[1], 1, tensor); }, fails(NYB_ERROR_VALUE, "zero point must be -8"));
  desc.zero_point = -8;
  Tensor again(desc);
  nybble::from_mnn(mnn[0], mnn[1], 1, again);
  std::vector<float> values(6);
  nybble::dequantize(again, array(values.data(), {2, 3}));
  EXPECT_THAT(values, ElementsAre(2, 17, 22, 36, 39, 24));
}

TEST(Descriptions, RefuseFieldsThatTheFormatHasNoUseFor) {
  const auto size_of = [](nyb_format format, auto change) {
    return [=] {
      nyb_tensor_desc desc = nybble::describe(format, {8, 256});
      change(desc);
      return nybble::tensor_bytes(desc);
    };
  };
  EXPECT_EQ(size_of(NYB_INT4, [](auto&) {})(), 8U * (128 + 2 * 4));
  EXPECT_THAT(size_of(NYB_Q4_0, [](auto& d) { d.group_size = 32; }), fails(NYB_ERROR_VALUE, "no group size"));
  EXPECT_THAT(size_of(NYB_INT8, [](auto& d) { d.scale = 1; }), fails(NYB_ERROR_VALUE, "no scale"));
  EXPECT_THAT(size_of(NYB_INT4, [](auto& d) { d.zero_point = -8; }), fails(NYB_ERROR_VALUE, "zero point"));
  EXPECT_THAT(size_of(NYB_INT4, [](auto& d) { d.group_size = -1; }), fails(NYB_ERROR_VALUE, "must be positive"));
  EXPECT_THAT(size_of(NYB_QINT8, [](auto&) {}), fails(NYB_ERROR_VALUE, "the scale is 0"));
  EXPECT_THAT(size_of(NYB_Q8_0, [](auto& d) { d.layout = NYB_LAYOUT_PLANAR; }),
              fails(NYB_ERROR_VALUE, "it has rows, packed"));
  EXPECT_THAT(size_of(NYB_Q8_0, [](auto& d) { d.layout = 5; }), fails(NYB_ERROR_VALUE, "unknown layout 5"));
}

}  // namespace
