// Parses one GGUF file's header, and trusts nothing in it.
#include <cstring>
#include <set>
#include <utility>

#include "core/sizes.hpp"
#include "gguf/reader.hpp"
#include "ops/describe.hpp"

namespace nyb::gguf {
namespace {

// Every read of the header goes through here, so none passes the end of the file.
class Cursor {
 public:
  explicit Cursor(std::span<const std::byte> file) : file_(file) {}

  size_t position() const { return position_; }

  // Refuses `count` items of at least `least_bytes` each that the rest of the file, or of a header, could not hold.
  void expect(uint64_t count, size_t least_bytes) const {
    if (count > (file_.size() - position_) / least_bytes) {
      fail("the file is cut off or damaged: its header runs past its end at ", file_.size(), " bytes");
    }
    if (position_ + count * least_bytes > kMostHeaderBytes) {
      fail("the header takes more than ", kMostHeaderBytes, " bytes, which is the limit");
    }
  }

  const std::byte* take(uint64_t count, size_t item_bytes) {
    expect(count, item_bytes);
    return file_.data() + std::exchange(position_, position_ + count * item_bytes);
  }

  template <class Number>
  Number number() {
    Number value{};
    std::memcpy(&value, take(1, sizeof(value)), sizeof(value));
    return value;
  }

  std::string_view string() {
    const auto size = number<uint64_t>();
    return {reinterpret_cast<const char*>(take(size, 1)), size};
  }

  std::string_view name(const char* what, uint64_t longest) {
    const std::string_view text = string();
    if (text.size() > longest) fail(what, ' ', quote(text), " has ", text.size(), " bytes; the limit is ", longest);
    return text;
  }

 private:
  std::span<const std::byte> file_;
  size_t position_ = 0;
};

void check_signature(Cursor& cursor, std::span<const std::byte> file) {
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  if (text.empty()) fail("the file is empty");
  if (text.starts_with("version https://git-lfs")) fail("this is a Git LFS pointer, not the model; run `git lfs pull`");
  if (!kMagic.starts_with(text.substr(0, kMagic.size()))) fail("not a GGUF file: it does not start with \"GGUF\"");
  cursor.take(kMagic.size(), 1);
  const auto version = cursor.number<uint32_t>();
  if (version != 0 && version % 0x10000 == 0) fail("the file is big-endian; nybble reads little-endian GGUF");
  if (version != 2 && version != kVersion) fail("the GGUF version is ", version, "; nybble reads versions 2 and 3");
}

uint64_t read_count(Cursor& cursor, const char* what, uint64_t limit) {
  const auto count = cursor.number<uint64_t>();
  if (count > limit) fail("the file claims ", count, ' ', what, "; the limit is ", limit);
  return count;
}

Entry read_value(Cursor& cursor, std::string_view key, uint64_t& strings_so_far) {
  Entry entry{key, cursor.number<nyb_value_type>(), false, 1, nullptr, {}};
  if (entry.type == kArrayType) {
    entry.is_array = true;
    entry.type = cursor.number<nyb_value_type>();
    entry.count = cursor.number<uint64_t>();
  }
  if (entry.type != NYB_VALUE_STRING) {
    entry.numbers = cursor.take(entry.count, value_bytes(entry.type));
    check_booleans(entry);
    return entry;
  }
  cursor.expect(entry.count, sizeof(uint64_t));
  check_string_count(entry.count, strings_so_far);
  strings_so_far += entry.count;
  entry.strings.reserve(entry.count);
  for (size_t i = 0; i < entry.count; ++i) {
    const std::string_view text = cursor.string();
    entry.strings.push_back({text.data(), text.size()});
  }
  return entry;
}

TensorRecord read_record(Cursor& cursor, std::string_view name, const Shard& shard) {
  const auto rank = cursor.number<uint32_t>();
  if (rank > NYB_MAX_TENSOR_RANK) fail("its rank is ", rank, "; the limit is ", NYB_MAX_TENSOR_RANK);
  std::array<int64_t, NYB_MAX_TENSOR_RANK> extents{1};  // GGUF's rank 0 is one element
  for (uint32_t axis = rank; axis > 0; --axis) extents[axis - 1] = cursor.number<int64_t>();
  const auto type = cursor.number<uint32_t>();
  const Shape shape({extents.data(), std::max(rank, 1U)});
  const Format* format = find_format(static_cast<nyb_format>(type));
  std::optional<TensorDesc> desc;
  if (format != nullptr && format->in_gguf()) desc = describe_tensor(*format, NYB_LAYOUT_ROWS, shape);
  // Whatever its type, a tensor that has elements takes a byte, and that byte is checked as any others are.
  const int64_t least_bytes = desc ? desc->bytes : std::min<int64_t>(shape.elements(), 1);
  return {name, type, shape, desc, least_bytes, cursor.number<uint64_t>(), shard.file};
}

void place(TensorRecord& record, uint64_t data_start, uint64_t alignment, uint64_t file_bytes) {
  if (record.offset_bytes % alignment != 0 || record.offset_bytes > static_cast<uint64_t>(kLargestSize)) {
    fail("tensor ", quote(record.name), " has the offset ", record.offset_bytes,
         "; it must lie in the file and be a multiple of ", alignment);
  }
  record.offset_bytes = record.bytes == 0 ? 0 : record.offset_bytes + data_start;
  const uint64_t end = record.offset_bytes + record.bytes;
  if (end > file_bytes) {
    fail("the file is cut off: it has ", file_bytes, " bytes, but tensor ", quote(record.name),
         record.desc ? " ends at " : join(", of type number ", record.type, ", starts at "),
         record.desc ? end : record.offset_bytes);
  }
}

// Lists the tensors that take room, in the order of their data.
std::vector<TensorRecord*> by_offset(std::vector<TensorRecord>& records) {
  std::vector<TensorRecord*> placed;
  for (TensorRecord& record : records) {
    if (record.bytes > 0) placed.push_back(&record);
  }
  std::ranges::sort(placed, {}, &TensorRecord::offset_bytes);
  return placed;
}

// Refuses tensors that overlap, with which a small file could stand for any amount of data.
void require_apart(const std::vector<TensorRecord*>& placed) {
  for (size_t i = 1; i < placed.size(); ++i) {
    if (placed[i - 1]->offset_bytes + placed[i - 1]->bytes <= placed[i]->offset_bytes) continue;
    fail("the file is damaged: tensors ", quote(placed[i - 1]->name), " and ", quote(placed[i]->name), " overlap");
  }
}

void measure_unknown_types(const std::vector<TensorRecord*>& placed, uint64_t file_bytes) {
  for (size_t i = 0; i < placed.size(); ++i) {
    const uint64_t end = i + 1 < placed.size() ? placed[i + 1]->offset_bytes : file_bytes;
    if (!placed[i]->desc) placed[i]->bytes = static_cast<int64_t>(end - placed[i]->offset_bytes);
  }
}

void parse(Shard& shard) {
  const auto bytes = shard.file->bytes();
  Cursor cursor(bytes);
  check_signature(cursor, bytes);
  const uint64_t tensor_count = read_count(cursor, "tensors", kMostTensors);
  const uint64_t key_count = read_count(cursor, "keys", kMostKeys);

  std::set<std::string_view> keys;  // a hash table would be slow for a file whose names are chosen to collide
  uint64_t strings = 0;
  for (uint64_t i = 0; i < key_count; ++i) {
    const std::string_view key = cursor.name("key", kLongestKey);
    shard.entries.push_back(
        within([&] { return "key " + quote(key); }, [&] { return read_value(cursor, key, strings); }));
    if (!keys.insert(key).second) fail("key ", quote(key), " appears twice");
  }
  for (uint64_t i = 0; i < tensor_count; ++i) {
    const std::string_view name = cursor.name("tensor name", kLongestName);
    shard.tensors.push_back(
        within([&] { return "tensor " + quote(name); }, [&] { return read_record(cursor, name, shard); }));
  }

  const Entry* stated = shard.find(kAlignmentKey);
  const int64_t alignment = stated == nullptr ? kDefaultAlignment : alignment_of(*stated);
  const int64_t data_start = round_up(static_cast<int64_t>(cursor.position()), alignment);
  for (TensorRecord& record : shard.tensors) place(record, data_start, alignment, bytes.size());
  const std::vector<TensorRecord*> placed = by_offset(shard.tensors);
  require_apart(placed);
  measure_unknown_types(placed, bytes.size());
}

}  // namespace

Shard::Shard(std::string file_path) : path(std::move(file_path)), file(std::make_shared<MappedFile>(path)) {
  within([&] { return quote(path); }, [&] { parse(*this); });
}

const Entry* Shard::find(std::string_view key) const {
  const auto found = std::ranges::find(entries, key, &Entry::key);
  return found == entries.end() ? nullptr : &*found;
}

}  // namespace nyb::gguf
