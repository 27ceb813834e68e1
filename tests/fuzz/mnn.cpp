// Any bytes as MNN's tiles and table. What is taken must be the same in every layout, and after the way back to MNN.
#include <optional>

#include "fuzz.hpp"

namespace {

using fuzz::decoded;
using fuzz::require;
using fuzz::same_bits;
using nybble::array;
using nybble::Tensor;

nyb_tensor_desc describe(const fuzz::MnnHeader& header) {
  nyb_tensor_desc desc =
      nybble::describe(header.is_int8 != 0 ? NYB_INT8 : NYB_INT4, {header.n, header.k}, header.layout);
  desc.group_size = header.group_size;
  desc.asymmetric = header.asymmetric;
  desc.zero_point = header.is_int8 == 0 && header.asymmetric != 0 ? -8 : 0;
  return desc;
}

// Nothing if the bytes are too few.
std::optional<Tensor> read(const fuzz::MnnHeader& header, std::span<const uint8_t> bytes) {
  const nyb_tensor_desc desc = describe(header);
  const auto [tile_bytes, entries] = nybble::mnn_sizes(desc);
  const int64_t table_bytes = entries * (header.half_table != 0 ? 2 : 4);
  if (tile_bytes + table_bytes > std::ssize(bytes)) return std::nullopt;
  const std::vector tiles(bytes.begin(), bytes.begin() + tile_bytes);
  const std::vector table(bytes.begin() + tile_bytes, bytes.begin() + tile_bytes + table_bytes);
  Tensor tensor(desc);
  nybble::from_mnn(array(tiles.data(), NYB_I8, {tile_bytes}),
                   array(table.data(), header.half_table != 0 ? NYB_F16 : NYB_F32, {entries}), header.coef, tensor);
  return tensor;
}

Tensor through_mnn(const Tensor& tensor) {
  const auto [tile_bytes, entries] = nybble::mnn_sizes(tensor.desc());
  std::vector<int8_t> tiles(tile_bytes);
  std::vector<float> table(entries);
  const nyb_array tile_array = array(tiles.data(), {tile_bytes});
  const nyb_array table_array = array(table.data(), {entries});
  Tensor again(tensor.desc());
  nybble::from_mnn(tile_array, table_array, nybble::to_mnn(tensor, tile_array, table_array), again);
  return again;
}

std::vector<float> product(const Tensor& weights) {
  const int64_t n = weights.desc().shape[0];
  const int64_t k = weights.desc().shape[1];
  std::vector<float> x(k);
  for (int64_t i = 0; i < k; ++i) x[i] = static_cast<float>(i % 7 - 3);
  std::vector<float> y(n);
  nybble::matmul(array(x.data(), {k}), weights, array(y.data(), {n}));
  return y;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {  // NOLINT(readability-identifier-naming)
  fuzz::MnnHeader header{};
  if (size < sizeof(header)) return 0;
  std::memcpy(&header, data, sizeof(header));
  std::optional<Tensor> tensor;
  if (!fuzz::accepted([&] { tensor = read(header, std::span(data, size).subspan(sizeof(header))); }) || !tensor)
    return 0;

  const std::vector<float> values = decoded(*tensor);
  require(same_bits(values, decoded(through_mnn(*tensor))), "the way back to MNN changed the tensor");
  for (const nyb_layout layout : {NYB_LAYOUT_ROWS, NYB_LAYOUT_PACKED, NYB_LAYOUT_TILES}) {
    nyb_tensor_desc desc = tensor->desc();
    desc.layout = layout;
    if (values.empty() && !fuzz::accepted([&] { nybble::tensor_bytes(desc); })) continue;  // its rows are too long
    const Tensor other = tensor->to_layout(layout);
    require(same_bits(values, decoded(other)), "a layout changed the tensor");
    if (!values.empty()) require(same_bits(product(*tensor), product(other)), "a layout changed the product");
  }
  return 0;
}
