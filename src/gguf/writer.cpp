#include "gguf/writer.hpp"

#include <iomanip>

#include "backends/cpu/operations.hpp"
#include "core/sizes.hpp"
#include "ops/describe.hpp"
#include "ops/transfer.hpp"

namespace nyb::gguf {
namespace {

constexpr size_t kBytesBeforeKeys = 24;

template <class Number>
void put(std::string& out, Number value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

void put_string(std::string& out, std::string_view text) {
  put<uint64_t>(out, text.size());
  out += text;
}

// What the reader would refuse is not written.
void require_room(uint64_t header_bytes) {
  if (header_bytes > kMostHeaderBytes)
    fail("the header would take more than ", kMostHeaderBytes, " bytes, which is the limit");
}

std::string encode(const Entry& entry, uint64_t bytes_before) {
  std::string out;
  put_string(out, entry.key);
  if (entry.is_array) put(out, kArrayType);
  put(out, entry.type);
  if (entry.is_array) put<uint64_t>(out, entry.count);
  for (const nyb_string& text : entry.strings) {
    require_room(bytes_before + out.size() + std::min<uint64_t>(text.size, kMostHeaderBytes));
    put_string(out, {text.data, text.size});
  }
  if (entry.type != NYB_VALUE_STRING) {
    require_room(bytes_before + entry.count * value_bytes(entry.type));
    check_booleans(entry);
    out += std::string_view(reinterpret_cast<const char*>(entry.numbers), entry.count * value_bytes(entry.type));
  }
  return out;
}

int64_t portable_alignment_of(const Entry& entry) {
  const int64_t alignment = alignment_of(entry);
  if (alignment < 8 || !std::has_single_bit<uint64_t>(alignment)) {
    fail(quote(entry.key), " is ", alignment, "; for every reader to take the file, it must be a power of two from 8");
  }
  return alignment;
}

// Copying a shard's metadata into a whole file is an easy mistake, so only a file that is named as a shard may be one.
void require_shard_name(const std::string& path, int64_t count) {
  const std::string ending = join("-of-", std::setfill('0'), std::setw(5), count, ".gguf");
  if (os::path_of(path).filename().u8string().find(std::u8string(ending.begin(), ending.end())) == std::string::npos)
    fail("'split.count' would mark this whole file as one shard; the name of one has ", ending, " in it");
}

}  // namespace

void Writer::require_stage(Stage latest) const {
  if (stage_ == Stage::kClosed)
    fail("the writer is closed: it has committed, or has run out of memory or failed to write");
  if (stage_ > latest) fail("metadata and declarations must come before the first tensor is written");
}

void Writer::add(const Entry& entry) {
  if (stage_ == Stage::kTensors && keys_.contains(std::string(entry.key))) return replace_value(entry);
  require_stage(Stage::kHeader);
  if (entry.key.size() > kLongestKey)
    fail("key ", quote(entry.key), " has ", entry.key.size(), " bytes; GGUF allows ", kLongestKey);
  std::string key(entry.key);
  if (key.empty()) fail("a key must not be empty");
  if (keys_.contains(key)) fail("key ", quote(key), " is given twice");
  if (keys_.size() == kMostKeys) fail("a file holds at most ", kMostKeys, " keys");
  check_string_count(entry.strings.size(), strings_);
  if (key == "split.count" && count_of(entry) > 1) require_shard_name(file_.path(), count_of(entry));
  const int64_t alignment = key == kAlignmentKey ? portable_alignment_of(entry) : alignment_;
  const std::string encoded =
      within([&] { return "key " + quote(key); }, [&] { return encode(entry, encoded_entries_.size()); });
  stage_ = Stage::kClosed;  // if memory runs out between these lines, the header's parts no longer agree
  keys_.emplace(std::move(key), Place{encoded_entries_.size(), encoded.size()});
  encoded_entries_ += encoded;
  alignment_ = alignment;
  strings_ += entry.strings.size();
  stage_ = Stage::kHeader;
}

void Writer::replace_value(const Entry& entry) {
  const Place place = keys_.at(std::string(entry.key));
  const std::string encoded = within([&] { return "key " + quote(entry.key); }, [&] { return encode(entry, 0); });
  if (entry.type != NYB_VALUE_STRING || entry.is_array || encoded.size() != place.bytes) {
    fail("key ", quote(entry.key), " is already written; only a string of the same size can replace its value");
  }
  stage_ = Stage::kClosed;
  file_.write_at(kBytesBeforeKeys + place.offset_bytes, std::as_bytes(std::span(encoded)));
  stage_ = Stage::kTensors;
}

void Writer::declare(std::string_view name, const TensorDesc& desc) {
  require_stage(Stage::kHeader);
  if (name.size() > kLongestName) {
    fail("tensor name ", quote(name), " has ", name.size(), " bytes; the limit is ", kLongestName);
  }
  if (name.find('\0') != std::string_view::npos) fail("tensor name ", quote(name), " has a null character");
  if (!desc.format->in_gguf()) {
    fail("tensor ", quote(name), " is ", desc.format->name,
         ", which GGUF cannot hold; it holds the block formats, such as q4_0, and plain numbers");
  }
  if (declared_.size() == kMostTensors) fail("a file holds at most ", kMostTensors, " tensors");
  if (names_.contains(std::string(name))) fail("tensor ", quote(name), " is given twice");
  Declared declared{std::string(name), describe_tensor(*desc.format, NYB_LAYOUT_ROWS, desc.shape)};
  stage_ = Stage::kClosed;  // if memory runs out between these lines, the two lists no longer agree
  names_.emplace(name);
  declared_.push_back(std::move(declared));
  stage_ = Stage::kHeader;
}

void Writer::begin_write() {
  if (std::exchange(stage_, Stage::kClosed) == Stage::kHeader) write_header();
}

void Writer::write(const Tensor& tensor) {
  require_stage(Stage::kTensors);
  if (written_ == declared_.size()) fail("all ", written_, " declared tensors are already written");
  const auto& [name, desc] = declared_[written_];
  const Shape& shape = tensor.desc().shape;
  const bool is_part = shape.columns() == desc.shape.columns() && shape.elements() < desc.shape.elements();
  if (tensor.desc().format != desc.format || (shape != desc.shape && !is_part)) {
    fail("tensor ", quote(name), " was declared as ", desc, ", but is ", tensor.desc());
  }
  if (const int64_t left = desc.shape.elements() - written_elements_; shape.elements() > left) {
    fail("tensor ", quote(name), " lacks only ", left / shape.columns(), " of its rows, and is given ", tensor.desc());
  }
  const Tensor on_host = tensor.device() == NYB_CPU ? tensor : on_cpu(tensor, Threads());
  begin_write();
  write_data(on_host);
  written_elements_ += shape.elements();
  if (written_elements_ == desc.shape.elements()) {
    pad(desc.bytes);
    written_elements_ = 0;
    ++written_;
  }
  stage_ = Stage::kTensors;
}

void Writer::commit() {
  require_stage(Stage::kTensors);
  if (written_ < declared_.size()) fail("tensor ", quote(declared_[written_].name), " is declared but not written");
  begin_write();
  file_.commit();
}

void Writer::write_header() {
  std::string header(kMagic);
  put(header, kVersion);
  put<uint64_t>(header, declared_.size());
  put<uint64_t>(header, keys_.size());
  header += encoded_entries_;
  int64_t offset = 0;
  for (const auto& [name, desc] : declared_) {
    put_string(header, name);
    put<uint32_t>(header, desc.shape.rank());
    for (int axis = desc.shape.rank() - 1; axis >= 0; --axis) put(header, desc.shape[axis]);
    put(header, desc.format->id);
    put(header, offset);
    offset += round_up(desc.bytes, alignment_);
    if (offset > kLargestSize) fail("the tensors take more than 2^56 bytes, which is the limit");
  }
  require_room(header.size());
  file_.write(std::as_bytes(std::span(header)));
  pad(std::ssize(header));
}

void Writer::write_data(const Tensor& tensor) {
  const Format& format = *tensor.desc().format;
  const Range blocks{0, tensor.desc().shape.elements() / format.block_size};
  std::vector<std::byte> unpacked;
  blocks.for_each_piece((4 << 20) / format.block_bytes, [&](Range part) {
    const int64_t bytes = part.size() * format.block_bytes;
    if (tensor.desc().layout == NYB_LAYOUT_ROWS && tensor.strided() == nullptr) {
      file_.write({tensor.data() + part.begin * format.block_bytes, static_cast<size_t>(bytes)});
      tensor.evict(part.begin * format.block_bytes, bytes);
    } else {
      unpacked.resize(bytes);
      cpu::get_blocks(tensor, part, unpacked.data());
      file_.write(unpacked);
    }
  });
}

void Writer::pad(int64_t bytes) { file_.write(std::vector<std::byte>(round_up(bytes, alignment_) - bytes)); }

}  // namespace nyb::gguf
