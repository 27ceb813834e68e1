// Where the documentation promises nothing, the result is garbage or a violation.
#include "calls.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace model {
namespace {

using Types = std::initializer_list<Type>;
constexpr Types kFloats{Type::kHalf, Type::kFloat};
constexpr Types kNumbers{Type::kHalf, Type::kFloat, Type::kInt16, Type::kInt32};

bool is_among(Type type, Types types) { return std::ranges::count(types, type) > 0; }

void require_type(const char* call, Type type, Types types) {
  if (!is_among(type, types)) violate(std::string(call) + " does not take " + name_of(type));
}

int64_t bytes_of(Type type, int64_t count) { return (count * bits_of(type) + 7) / 8; }

void require_aligned(const char* call, const Local& place, int64_t bytes = kBlockBytes) {
  if (place.offset_bits % (8 * bytes) != 0) violate(std::string(call) + " has a misaligned operand");
}

std::byte* operand(const char* call, const Local& place, int64_t bytes, Access access) {
  require_aligned(call, place);
  return core().touch(place, 0, bytes, access, call);
}

void require_apart(const char* call, const Local& a, int64_t a_bytes, const Local& b, int64_t b_bytes) {
  if (a.buffer == b.buffer && a.offset_bits < b.offset_bits + 8 * b_bytes &&
      b.offset_bits < a.offset_bits + 8 * a_bytes) {
    violate(std::string(call) + " has operands that overlap");
  }
}

// The elements of a source, which may coincide with the result unless that is wider.
class Input {
 public:
  Input(const char* call, const Source& source, const Local& out, int64_t out_bytes, int64_t count)
      : type_(source.tensor.type), number_(source.number) {
    const Local& in = source.tensor;
    if (in.buffer == nullptr) return;
    const int64_t bytes = bytes_of(type_, count);
    if (in.offset_bits != out.offset_bits || out_bytes > bytes) require_apart(call, in, bytes, out, out_bytes);
    data_ = operand(call, in, bytes, Access::kRead);
  }

  double operator[](int64_t index) const { return data_ == nullptr ? number_ : load(type_, data_, index); }

 private:
  Type type_;
  double number_;
  const std::byte* data_ = nullptr;
};

double result_of(Arithmetic what, double a, double b) {
  switch (what) {
    case Arithmetic::kAbs: return std::abs(a);
    case Arithmetic::kSqrt: return a <= 0 ? 12345 : std::sqrt(a);
    case Arithmetic::kLn: return std::log(a);
    case Arithmetic::kRelu: return a <= 0 ? 0 : a;
    case Arithmetic::kNot: return -1 - a;
    case Arithmetic::kAdd: return a + b;
    case Arithmetic::kMul: return a * b;
    case Arithmetic::kDiv: return a / b;
    case Arithmetic::kMin: return b < a ? b : a;
    case Arithmetic::kMax: return b > a ? b : a;
    default: return a;
  }
}

void require_type(const char* call, Arithmetic what, Type type) {
  switch (what) {
    case Arithmetic::kAbs:
    case Arithmetic::kSqrt:
    case Arithmetic::kLn:
    case Arithmetic::kDiv: return require_type(call, type, kFloats);
    case Arithmetic::kRelu: return require_type(call, type, {Type::kHalf, Type::kFloat, Type::kInt32});
    case Arithmetic::kNot: return require_type(call, type, {Type::kInt16, Type::kUint16});
    case Arithmetic::kDuplicate:
      if (type == Type::kBf16 || type == Type::kUint16) return;
      [[fallthrough]];
    default: return require_type(call, type, kNumbers);
  }
}

bool can_cast(Type to, Type from, Rounding rounding) {
  using enum Type;
  const auto is = [&](Types sources, Types targets) { return is_among(from, sources) && is_among(to, targets); };
  if (is({kInt4, kInt8, kUint8}, {kHalf}) || is({kHalf, kBf16, kInt16}, {kFloat}) || is({kInt32}, {kInt16}))
    return rounding == Rounding::kNone;
  if (is({kHalf}, {kInt4, kInt8, kUint8}) || is({kInt16, kFloat}, {kHalf}) || is({kInt32}, {kFloat})) return true;
  return rounding != Rounding::kNone &&
         (is({kFloat}, {kFloat, kBf16, kInt16, kInt32}) || is({kHalf}, {kInt16, kInt32}) || is({kBf16}, {kInt32}));
}

bool holds(Comparison mode, double a, double b) {
  return std::array{a < b, b < a, a == b, a <= b, a >= b, a != b}[static_cast<int>(mode)];
}

double largest_of(const std::byte* data, Type type, int64_t count) {
  double largest = -HUGE_VAL;
  for (int64_t i = 0; i < count; ++i) {
    const double value = load(type, data, i);
    require(!std::isnan(value), "a reduction meets NaN");
    largest = std::max(largest, value);
  }
  return largest;
}

void check_extent(const Local& place, const std::byte* global, int64_t room, const Extent& extent) {
  require(place.type != Type::kInt4, "a copy does not take int4b_t");
  require_aligned("a copy", place);
  const int64_t size = bytes_of(place.type, 1);
  require(extent.count <= 4095 && extent.bytes < 1 << 21, "a copy is too long");
  require(extent.bytes % size == 0 && reinterpret_cast<uintptr_t>(global) % size == 0, "a copy cuts an element");
  require(extent.count * (extent.bytes + extent.global_gap_bytes) - extent.global_gap_bytes <= room,
          "a copy overruns its global tensor");
}

int64_t whole_blocks(int64_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes; }

}  // namespace

void compute(Arithmetic what, const char* call, const Local& out, const Source& a, const Source& b, int64_t count) {
  require_type(call, what, out.type);
  require(count >= 0, "a count is negative");
  core().issue(kVector);
  const int64_t bytes = bytes_of(out.type, count);
  const Input first(call, a, out, bytes, count);
  const Input second(call, b, out, bytes, count);
  std::byte* to = operand(call, out, bytes, Access::kWrite);
  for (int64_t i = 0; i < count; ++i) store(out.type, to, i, result_of(what, first[i], second[i]));
}

// What is finite saturates, in floats too.
void cast(const Local& out, const Local& in, Rounding rounding, int64_t count) {
  if (!can_cast(out.type, in.type, rounding))
    violate(std::string("Cast does not take ") + name_of(in.type) + " to " + name_of(out.type) + " in this mode");
  require(count % 2 == 0 || (out.type != Type::kInt4 && in.type != Type::kInt4), "Cast of an odd count of int4b_t");
  const bool to_float = out.type >= Type::kHalf;
  const bool to_whole = !to_float || out.type == in.type;
  require(to_whole || rounding != Rounding::kTruncate, "the model does not truncate to a narrower float");
  core().issue(kVector);
  const int64_t bytes = bytes_of(out.type, count);
  const Input from("Cast", {in}, out, bytes, count);
  std::byte* to = operand("Cast", out, bytes, Access::kWrite);
  const double high = limit_of(out.type);
  const double low = to_float ? -high : out.type == Type::kUint8 ? 0 : -high - 1;
  for (int64_t i = 0; i < count; ++i) {
    double value = from[i];
    if (to_whole) value = rounding == Rounding::kTruncate ? std::trunc(value) : std::nearbyint(value);
    if (!to_float && std::isnan(value)) value = 5;
    store(out.type, to, i, to_float && !std::isfinite(value) ? value : std::clamp(value, low, high));
  }
}

void compare(const Local& bits, const Local& a, const Source& b, Comparison mode, int64_t count) {
  if (a.type != Type::kInt32 || mode != Comparison::EQ) require_type("Compare", a.type, kFloats);
  require_type("Compare", bits.type, {Type::kUint8});
  require(bytes_of(a.type, count) % 256 == 0, "Compare does not span a multiple of 256 bytes");
  core().issue(kVector);
  require_apart("Compare", bits, count / 8, a, bytes_of(a.type, count));
  const Input first("Compare", {a}, bits, count / 8, count);
  const Input second("Compare", b, bits, count / 8, count);
  std::byte* to = operand("Compare", bits, count / 8, Access::kWrite);
  std::fill_n(to, count / 8, std::byte{0});
  for (int64_t i = 0; i < count; ++i) to[i / 8] |= std::byte{holds(mode, first[i], second[i])} << (i % 8);
}

void select(const Local& out, const Local& bits, const Local& a, const Source& b, int64_t count) {
  require_type("Select", out.type, kFloats);
  core().issue(kVector);
  const int64_t bytes = bytes_of(out.type, count);
  require_apart("Select", bits, (count + 7) / 8, out, bytes);
  const std::byte* mask = operand("Select", bits, (count + 7) / 8, Access::kRead);
  const Input first("Select", {a}, out, bytes, count);
  const Input second("Select", b, out, bytes, count);
  std::byte* to = operand("Select", out, bytes, Access::kWrite);
  for (int64_t i = 0; i < count; ++i)
    store(out.type, to, i, (std::to_integer<int>(mask[i / 8]) >> (i % 8) & 1) != 0 ? first[i] : second[i]);
}

void reduce_max(const Local& out, const Local& in, const Local& scratch, int64_t count) {
  require_type("ReduceMax", in.type, kFloats);
  require(count > 0, "ReduceMax of nothing");
  core().issue(kVector);
  const int64_t bytes = bytes_of(in.type, count);
  const int64_t scratch_bytes = whole_blocks(bytes_of(in.type, (bytes + 255) / 256 * 2));
  require_apart("ReduceMax", scratch, scratch_bytes, in, bytes);
  const double largest = largest_of(operand("ReduceMax", in, bytes, Access::kRead), in.type, count);
  fill_with_garbage(operand("ReduceMax", scratch, scratch_bytes, Access::kWrite), scratch_bytes);
  std::byte* to = operand("ReduceMax", out, bytes_of(in.type, 2), Access::kWrite);
  fill_with_garbage(to, bytes_of(in.type, 2));
  store(in.type, to, 0, largest);
}

void reduce_repeats(const Local& out, const Local& in, int mask, int repeats, int repeat_stride) {
  constexpr const char* kCall = "WholeReduceMax";
  require_type(kCall, in.type, kFloats);
  require(mask > 0 && bytes_of(in.type, mask) <= 256 && repeats > 0 && repeats <= 255,
          "WholeReduceMax has too long a mask or too many repeats");
  core().issue(kVector);
  const int64_t bytes = (repeats - 1) * repeat_stride * kBlockBytes + bytes_of(in.type, mask);
  require_apart(kCall, out, bytes_of(in.type, repeats), in, bytes);
  const std::byte* from = operand(kCall, in, bytes, Access::kRead);
  require_aligned(kCall, out, bytes_of(in.type, 1));
  std::byte* to = core().touch(out, 0, bytes_of(in.type, repeats), Access::kWrite, kCall);
  for (int i = 0; i < repeats; ++i)
    store(in.type, to, i, largest_of(from + i * kBlockBytes * repeat_stride, in.type, mask));
}

void broadcast(const Local& out, const Local& in, int repeats, int block_stride, int repeat_stride) {
  const int64_t size = bytes_of(in.type, 1);
  if (size != 2 && size != 4) require_type("Brcb", in.type, {});
  require(out.buffer != in.buffer, "Brcb has operands that overlap");
  require_aligned("Brcb", out);
  core().issue(kVector);
  const std::byte* from = operand("Brcb", in, 8 * size * repeats, Access::kRead);
  for (int i = 0; i < 8 * repeats; ++i) {
    const int64_t block = i / 8 * repeat_stride + i % 8 * block_stride;
    std::byte* to = core().touch(out, block * kBlockBytes, kBlockBytes, Access::kWrite, "Brcb");
    for (int64_t at = 0; at < kBlockBytes; at += size) std::memcpy(to + at, from + i * size, size);
  }
}

int64_t rounded_down(Type type, int64_t count) { return bytes_of(type, count) / kBlockBytes * kBlockBytes; }

void copy_within(const Local& to, const Local& from, int64_t count) {
  require(to.type != Type::kInt4, "a copy does not take int4b_t");
  core().issue(kVector);
  const int64_t bytes = rounded_down(to.type, count);
  require_apart("DataCopy", to, bytes, from, bytes);
  const std::byte* source = operand("DataCopy", from, bytes, Access::kRead);
  std::memcpy(operand("DataCopy", to, bytes, Access::kWrite), source, bytes);
}

void copy_in(const Local& to, const std::byte* from, int64_t room, const Extent& extent) {
  check_extent(to, from, room, extent);
  core().issue(kLoad);
  const int64_t whole = whole_blocks(extent.bytes);
  for (int64_t i = 0; i < extent.count; ++i, from += extent.bytes + extent.global_gap_bytes) {
    core().touch(from, extent.bytes, Access::kRead);
    std::byte* at =
        core().touch(to, i * (whole + extent.local_gap_blocks * kBlockBytes), whole, Access::kWrite, "a copy");
    std::memcpy(at, from, extent.bytes);
    fill_with_garbage(at + extent.bytes, whole - extent.bytes);
  }
}

void copy_out(std::byte* to, int64_t room, const Local& from, const Extent& extent) {
  check_extent(from, to, room, extent);
  core().issue(kStore);
  const int64_t whole = whole_blocks(extent.bytes);
  for (int64_t i = 0; i < extent.count; ++i, to += extent.bytes + extent.global_gap_bytes) {
    const std::byte* at =
        core().touch(from, i * (whole + extent.local_gap_blocks * kBlockBytes), whole, Access::kRead, "a copy");
    core().touch(to, extent.bytes, Access::kWrite);
    std::memcpy(to, at, extent.bytes);
  }
}

// The order of a sum is not documented, so this one runs backwards.
void multiply(const CubeTile& tile) {
  require_type("Matmul", tile.type, {Type::kHalf, Type::kBf16, Type::kFloat, Type::kInt8});
  require_type("Matmul's result", tile.sum_type, {tile.type == Type::kInt8 ? Type::kInt32 : Type::kFloat});
  require(tile.k_pitch <= 65535 && tile.n_pitch <= 65535, "Matmul has a row of more than 65535 elements");
  require(tile.k <= tile.k_pitch && tile.n <= tile.n_pitch, "Matmul has a tile wider than its matrix");
  core().issue(kCube);
  ++counters().cube_tiles;
  const auto rows_of = [&](const std::byte* data, int64_t rows) {
    require(reinterpret_cast<uintptr_t>(data) % bytes_of(tile.type, 1) == 0, "Matmul has a misaligned operand");
    std::vector<float> values(rows * tile.k);
    for (int64_t row = 0; row < rows; ++row, data += bytes_of(tile.type, tile.k_pitch)) {
      core().touch(data, bytes_of(tile.type, tile.k), Access::kRead);
      for (int64_t i = 0; i < tile.k; ++i) values[row * tile.k + i] = static_cast<float>(load(tile.type, data, i));
    }
    for (float& value : values)
      value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & ~0U << (24 - cube_operand_bits));
    return values;
  };
  const std::vector<float> a = rows_of(tile.a, tile.m);
  const std::vector<float> b = rows_of(tile.b, tile.n);
  for (int64_t row = 0; row < tile.m; ++row) {
    std::byte* to = tile.c + 4 * row * tile.n_pitch;
    core().touch(to, 4 * tile.n, Access::kWrite);
    for (int64_t output = 0; output < tile.n; ++output) {
      double sum = 0;
      for (int64_t i = tile.k - 1; i >= 0; --i) {
        sum += double{a[row * tile.k + i]} * b[output * tile.k + i];
        if (tile.type != Type::kInt8) sum = static_cast<float>(sum);
      }
      store(tile.sum_type, to, output, sum);
    }
  }
}

}  // namespace model
