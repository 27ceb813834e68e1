#include "formats/array_io.hpp"

#include <cstring>

#include "formats/registry.hpp"

namespace nyb {
namespace {

constexpr int64_t kStagedElements = 256;

// How many elements from `position` on are evenly spaced.
int64_t evenly_spaced(const Array& array, int64_t position) {
  if (array.is_dense()) return array.shape().elements() - position;
  return array.shape().columns() - position % array.shape().columns();
}

bool is_contiguous(const Array& array) { return array.column_stride_bytes() == array.type().block_bytes; }

void copy_elements(int element_bytes, int64_t count, const std::byte* from, int64_t from_stride, std::byte* to,
                   int64_t to_stride) {
  if (element_bytes == 2) {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, 2);
  } else {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, 4);
  }
}

// Calls visit(address, elements before it in the run, count) for evenly spaced pieces that can be staged.
template <class Visit>
void for_each_piece(const Array& array, Range run, Visit visit) {
  for (int64_t position = run.begin; position < run.end;) {
    int64_t count = std::min(run.end - position, evenly_spaced(array, position));
    if (!is_contiguous(array)) count = std::min(count, kStagedElements);
    visit(array.at(position), position - run.begin, count);
    position += count;
  }
}

}  // namespace

float* floats_in_place(const Array& array, Range run) {
  if (array.type().id != NYB_F32 || !is_contiguous(array) || evenly_spaced(array, run.begin) < run.size()) {
    return nullptr;
  }
  std::byte* first = array.at(run.begin);
  return reinterpret_cast<uintptr_t>(first) % alignof(float) == 0 ? reinterpret_cast<float*>(first) : nullptr;
}

const float* read_floats(const Array& array, Range run, float* buffer) {
  if (const float* in_place = floats_in_place(array, run)) return in_place;
  const Codec& codec = codec_of(array.type());
  const int element_bytes = array.type().block_bytes;
  for_each_piece(array, run, [&](const std::byte* piece, int64_t done, int64_t count) {
    if (is_contiguous(array)) return codec.decode(piece, count, buffer + done);
    std::byte staged[kStagedElements * sizeof(float)];
    copy_elements(element_bytes, count, piece, array.column_stride_bytes(), staged, element_bytes);
    codec.decode(staged, count, buffer + done);
  });
  return buffer;
}

void write_floats(const Array& array, Range run, const float* values) {
  const Codec& codec = codec_of(array.type());
  const int element_bytes = array.type().block_bytes;
  for_each_piece(array, run, [&](std::byte* piece, int64_t done, int64_t count) {
    std::byte staged[kStagedElements * sizeof(float)];
    codec.encode(values + done, count, is_contiguous(array) ? piece : staged);
    if (!is_contiguous(array))
      copy_elements(element_bytes, count, staged, element_bytes, piece, array.column_stride_bytes());
  });
}

}  // namespace nyb
