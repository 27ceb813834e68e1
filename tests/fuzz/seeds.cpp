// Writes the fuzzers' first inputs with the library's own writers. Usage: seeds FOLDER
#include <fstream>
#include <random>
#include <sstream>

#include "fuzz.hpp"

namespace {

namespace fs = std::filesystem;
using nybble::array;
using nybble::GgufWriter;
using nybble::Tensor;

Tensor filled(const nyb_tensor_desc& desc) {
  std::vector<float> values(desc.shape[0] * desc.shape[1]);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
  Tensor tensor(desc);
  nybble::quantize(array(values.data(), fuzz::shape_of(desc)), tensor);
  return tensor;
}

void add(GgufWriter& writer, std::string_view key, nyb_value_type type, const void* data, size_t count = 1) {
  writer.add_metadata({sizeof(nyb_metadata), {key.data(), key.size()}, type, count == 1 ? 0 : 1, count, data});
}

void finish(GgufWriter& writer, const std::string& name, nyb_format format) {
  const Tensor tensor = filled(nybble::describe(format, {2, nybble::format_info(format).block_size}));
  for (const char* suffix : {".a", ".b"}) writer.declare(name + suffix, tensor.desc());
  for (int i = 0; i < 2; ++i) writer.write(tensor);
  writer.commit();
}

std::string contents_of(const fs::path& path) { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); }

// The writer takes no unknown type, so the first tensor gets its number afterwards. That follows the name, the rank and
// two extents.
void write_unknown_type(const fs::path& path, uint32_t type) {
  GgufWriter writer(path);
  finish(writer, "w", NYB_Q4_0);
  std::string bytes = contents_of(path);
  std::memcpy(&bytes[bytes.find("w.a") + 3 + sizeof(uint32_t) + 2 * sizeof(uint64_t)], &type, sizeof(type));
  std::ofstream(path) << bytes;
}

// The writer makes shards only under their own names, so the key that marks one gets its name afterwards.
std::string shard(const fs::path& path, uint16_t number) {
  const uint16_t count = 2;
  const int32_t tensors = 4;
  GgufWriter writer(path);
  add(writer, "split.no", NYB_VALUE_U16, &number);
  add(writer, "split.COUNT", NYB_VALUE_U16, &count);
  add(writer, "split.tensors.count", NYB_VALUE_I32, &tensors);
  finish(writer, std::to_string(number), NYB_Q4_0);
  std::string bytes = contents_of(path);
  return bytes.replace(bytes.find("COUNT"), 5, "count");
}

void write_gguf(const fs::path& folder) {
  const nyb_string words[] = {{"one", 3}, {"", 0}};
  const uint64_t numbers[] = {1, 1, 1};
  const uint32_t alignment = 8;
  for (const nyb_format format : nybble::formats()) {
    const nyb_format_info info = nybble::format_info(format);
    if (info.in_gguf == 0 || info.computable == 0) continue;
    GgufWriter writer(folder / info.name);
    const nyb_value_type type = format % 13 == 9 ? NYB_VALUE_BOOL : format % 13;  // 9 is the array itself
    add(writer, "one", type, type == NYB_VALUE_STRING ? static_cast<const void*>(words) : numbers);
    add(writer, "words", NYB_VALUE_STRING, words, 2);
    add(writer, "numbers", NYB_VALUE_I64, numbers, 3);
    add(writer, "general.alignment", NYB_VALUE_U32, &alignment);
    finish(writer, "w", format);
  }
  for (const uint32_t type : {4U, 77U, uint32_t{NYB_INT4}, UINT32_MAX})
    write_unknown_type(folder / ("type_" + std::to_string(type)), type);
  const std::string shards = shard(folder / "shards", 0) + std::string(fuzz::kNextShard) + shard(folder / "shards", 1);
  std::ofstream(folder / "shards") << shards;
}

void write_mnn(const fs::path& folder) {
  for (int variant = 0; variant < 16; ++variant) {
    const auto bit = [&](int place) { return static_cast<uint8_t>(variant >> place & 1); };
    fuzz::MnnHeader header{bit(0), bit(1), bit(2), bit(3), 0, 1 + variant, 80 - variant, 32 - variant};
    nyb_tensor_desc desc = nybble::describe(bit(0) != 0 ? NYB_INT8 : NYB_INT4, {header.n, header.k});
    desc.group_size = header.group_size;
    desc.asymmetric = header.asymmetric;
    const auto [tile_bytes, entries] = nybble::mnn_sizes(desc);
    std::string bytes(tile_bytes + entries * 4, 0);
    header.coef = nybble::to_mnn(filled(desc), array(bytes.data(), NYB_I8, {tile_bytes}),
                                 array(&bytes[tile_bytes], bit(2) != 0 ? NYB_F16 : NYB_F32, {entries}));
    std::ofstream(folder / std::to_string(variant)).write(reinterpret_cast<const char*>(&header), sizeof(header))
        << bytes;
  }
}

// That fuzzer's input is a list of choices, most of which make a valid call.
void write_shapes(const fs::path& folder) {
  std::mt19937 random(1);
  for (int seed = 0; seed < 500; ++seed) {
    std::ofstream file(folder / std::to_string(seed));
    for (int i = 0; i < 160; ++i) file.put(static_cast<char>(random()));
  }
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 2) throw std::runtime_error("usage: seeds FOLDER");
  for (const auto& [name, write] : {std::pair{"gguf", &write_gguf}, {"mnn", &write_mnn}, {"shapes", &write_shapes}}) {
    fs::create_directories(fs::path(arguments[1]) / name);
    write(fs::path(arguments[1]) / name);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
