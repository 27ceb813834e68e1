// Shapes, arrays and tensors from a fuzzer's bytes. Each operand has a plain twin with the same values.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <array>
#include <numeric>
#include <optional>
#include <random>

#include "fuzz.hpp"

namespace fuzz {

using Shape = std::vector<int64_t>;

// Thrown where honest operands would need more memory or time than a run has.
struct TooLarge {};
constexpr double kMostElements = 1 << 16;
constexpr double kMostBytes = 1 << 20;

inline Shape operator+(Shape a, const Shape& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

// Zeros, which an exhausted input gives, always choose what is ordinary.
class Choices {
 public:
  Choices(const uint8_t* data, size_t size) : bytes_(data, size) {}

  int below(int count) { return bytes_.ConsumeIntegral<uint8_t>() % count; }
  bool rarely() { return below(64) == 63; }
  template <class T>
  T among(std::initializer_list<T> options) {
    return options.begin()[below(static_cast<int>(options.size()))];
  }

  int64_t extreme() {
    const uint64_t power = uint64_t{1} << below(64);
    return static_cast<int64_t>((below(2) == 0 ? power : -power) - below(2));
  }
  int64_t extent(int most) { return below(16) == 15 ? (below(2) == 0 ? 0 : extreme()) : 1 + below(most); }
  // One of `count` codes of an enumeration, or rarely none of them.
  int32_t code(int count) { return rarely() ? static_cast<int32_t>(extreme()) : below(count); }

  // Rarely with an axis more or less, or another extent.
  Shape nearly(Shape shape) {
    if (!rarely()) return shape;
    if (!shape.empty() && below(2) == 0) shape.erase(shape.begin() + below(static_cast<int>(shape.size())));
    if (below(2) == 0) shape.insert(shape.begin() + below(static_cast<int>(shape.size()) + 1), extent(9));
    return shape;
  }

 private:
  FuzzedDataProvider bytes_;
};

// An array at odd strides, in memory that ends where it does, and its dense twin.
class Arrays {
 public:
  // `integer` gives the values of an array of integers, by position.
  template <class Integer>
  Arrays(Choices& choices, nyb_format type, const Shape& shape, bool is_output, Integer integer)
      : element_bytes_(nybble::format_info(type).block_bytes) {
    if (shape.size() > NYB_MAX_ARRAY_RANK) throw TooLarge();
    strided_ = {sizeof(nyb_array), &element_bytes_, type, static_cast<int32_t>(shape.size()), {}, {}, NYB_CPU, 0};
    std::ranges::copy(shape, strided_.shape);
    choose_strides(choices, is_output);
    dense_ = strided_;
    double elements = 1;
    double span = element_bytes_;
    bool impossible = false;
    for (int axis = 0; axis < strided_.rank; ++axis) {
      const double reach =
          std::abs(static_cast<double>(strided_.strides_bytes[axis])) * (static_cast<double>(shape[axis]) - 1);
      elements *= static_cast<double>(shape[axis]);
      span += reach;
      impossible = impossible || shape[axis] < 0 || reach > 0x1p57;
    }
    if (elements == 0 || elements > 0x1p57 || impossible) return;  // there is nothing that the library may touch
    if (elements > kMostElements || span > kMostBytes) throw TooLarge();
    elements_ = static_cast<int64_t>(elements);
    place(choices.below(4));
    fill(choices, integer);
    dense_memory_ = gathered();
    dense_ = nybble::array(dense_memory_.data(), type, shape);
  }
  Arrays(const Arrays&) = delete;

  const nyb_array* get(bool plain) const { return plain ? &dense_ : &strided_; }

  // Whether the twins hold the same values, NaN payloads aside.
  bool agree() const {
    const std::vector<uint8_t> values = gathered();
    if (values == dense_memory_) return true;
    if (dense_.type != NYB_F32 && dense_.type != NYB_F16 && dense_.type != NYB_BF16) return false;
    const auto floats = [&](const std::vector<uint8_t>& bytes) {
      return decoded(nybble::Tensor::wrap(nybble::array(bytes.data(), dense_.type, {elements_})));
    };
    return same_bits(floats(values), floats(dense_memory_));
  }

 private:
  // Axes in any order, with gaps, some reversed; an input's may be anything.
  void choose_strides(Choices& choices, bool is_output) {
    const int rank = strided_.rank;
    const int first = choices.below(2) == 0 || rank == 0 ? 0 : choices.below(rank);
    uint64_t stride = element_bytes_;
    for (int step = rank - 1; step >= 0; --step) {
      const int axis = (first + step) % rank;
      const int manner = choices.below(16);
      stride += manner == 11 ? 1 : manner == 12 ? stride : 0;
      strided_.strides_bytes[axis] = static_cast<int64_t>(manner == 13 ? -stride : stride);
      if (manner == 14 && (!is_output || choices.below(8) == 0)) strided_.strides_bytes[axis] = choices.below(9);
      if (manner == 15 && choices.below(8) == 0) strided_.strides_bytes[axis] = choices.extreme();
      stride *= static_cast<uint64_t>(strided_.shape[axis]);
    }
  }

  void place(int misalignment) {
    int64_t before = misalignment;
    int64_t after = element_bytes_;
    for (int axis = 0; axis < strided_.rank; ++axis) {
      const int64_t reach = strided_.strides_bytes[axis] * (strided_.shape[axis] - 1);
      (reach < 0 ? before : after) += std::abs(reach);
    }
    memory_.resize(before + after);
    strided_.data = &memory_[before];
  }

  template <class Integer>
  void fill(Choices& choices, Integer integer) {
    std::minstd_rand random(choices.below(256));
    const bool any_bits = choices.below(8) == 7;
    for (int64_t i = 0; i < elements_; ++i) {
      // Unless any bits will do, floats of all three types stay below 2 in size.
      const auto floats = static_cast<uint32_t>(random() * 2654435761U);
      int64_t bits = any_bits ? floats : (floats & 0xbfffbfff) | 0x3c003c00;
      if (strided_.type == NYB_I8 || strided_.type == NYB_I32 || strided_.type == NYB_I64) bits = integer(i);
      std::memcpy(at(i), &bits, element_bytes_);
    }
  }

  uint8_t* at(int64_t position) const {
    auto* address = static_cast<uint8_t*>(strided_.data);
    for (int axis = strided_.rank - 1; axis >= 0; position /= strided_.shape[axis--])
      address += position % strided_.shape[axis] * strided_.strides_bytes[axis];
    return address;
  }

  std::vector<uint8_t> gathered() const {
    std::vector<uint8_t> bytes(elements_ * element_bytes_);
    for (int64_t i = 0; i < elements_; ++i) std::memcpy(&bytes[i * element_bytes_], at(i), element_bytes_);
    return bytes;
  }

  int32_t element_bytes_;
  int64_t elements_ = 0;
  nyb_array strided_{};
  nyb_array dense_{};
  std::vector<uint8_t> memory_;
  std::vector<uint8_t> dense_memory_;
};

// A tensor of any bytes in any layout, in memory that ends where it does, and its twin in the rows layout.
class Tensors {
 public:
  Tensors(Choices& choices, const nyb_tensor_desc& desc) {
    const size_t bytes = nybble::tensor_bytes(desc);
    if (static_cast<double>(bytes) > kMostBytes / 8) throw TooLarge();
    const int misalignment = choices.below(4);
    memory_.resize(misalignment + bytes);
    std::minstd_rand random(choices.below(256));
    const auto mask = choices.among<unsigned>({0xb7, 0xb7, 0xff, 0});  // the first keeps every float finite
    for (std::byte& byte : memory_) byte = static_cast<std::byte>(random() >> 8 & mask);
    given_ = nybble::Tensor::wrap(desc, std::span(memory_).subspan(misalignment));
    rows_ = given_->to_layout(NYB_LAYOUT_ROWS);
    if (desc.layout == NYB_LAYOUT_PACKED) given_->copy_from(*rows_);  // its bytes are the library's own affair
  }

  nybble::Tensor& get(bool plain) { return plain ? *rows_ : *given_; }

 private:
  std::vector<std::byte> memory_;
  std::optional<nybble::Tensor> given_;
  std::optional<nybble::Tensor> rows_;
};

}  // namespace fuzz
