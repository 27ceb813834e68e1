// Stands in for CANN's header, with just the calls that the kernels and the model's own tests make.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>

#include "calls.hpp"

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): these are CANN's names.
#define __aicore__
#define __global__
#define __vector__
#define __cube__
#define __gm__

// Arguments are copied at the launch.
#define NYB_ASCEND_LAUNCH(kernel, grid, ...) model::launch_with(kernel, (grid).cores, (grid).stream, __VA_ARGS__)

namespace model {

template <Type kType>
class ShortFloat {
 public:
  ShortFloat() = default;
  explicit ShortFloat(float value) { store(kType, bits_.data(), 0, value); }
  explicit operator double() const { return load(kType, bits_.data(), 0); }

 private:
  std::array<std::byte, 2> bits_{};
};

// A plain pointer among a kernel's arguments is the system's workspace.
template <class... Arguments>
void launch_with(void (*kernel)(Arguments...), int64_t cores, void* stream, Arguments... arguments) {
  if (!lets_launch(reinterpret_cast<const void*>(kernel), stream)) return;
  launch(cores, stream, [=] {
    [[maybe_unused]] const auto check = [](const auto& argument) {
      if constexpr (std::is_same_v<decltype(argument), uint8_t* const&>)
        require(is_on_device(argument, kSystemWorkspaceBytes), "the system's workspace is too small");
    };
    (check(arguments), ...);
    kernel(arguments...);
  });
}

}  // namespace model

using half = model::ShortFloat<model::Type::kHalf>;
using bfloat16_t = model::ShortFloat<model::Type::kBf16>;

enum pipe_t { PIPE_S, PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPE_ALL = model::kPipes };

namespace AscendC {

struct int4b_t {};

template <class T, class... All>
constexpr int position_among() {
  int position = 0;
  static_assert((std::is_same_v<T, All> || ...), "not an element type");
  static_cast<void>(((std::is_same_v<T, All> || (++position, false)) || ...));
  return position;
}

template <class T>
constexpr auto kTypeOf =
    static_cast<model::Type>(position_among<T, int4b_t, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t,
                                            half, bfloat16_t, float>());

enum class TPosition { GM, VECIN, VECOUT, VECCALC };
enum class RoundMode { CAST_NONE, CAST_RINT, CAST_TRUNC };
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };
enum class ReduceOrder { ORDER_ONLY_VALUE };
using CMPMODE = model::Comparison;

// Each is 8 times its source pipe plus its destination.
enum class HardEvent { S_V = 1, S_MTE2 = 2, S_MTE3 = 3, V_S = 8, MTE2_S = 16, MTE3_S = 24 };

struct DataCopyExtParams {
  uint16_t blockCount;
  uint32_t blockLen;
  uint32_t srcStride;
  uint32_t dstStride;
  uint32_t rsv;
};

template <class T>
struct DataCopyPadExtParams {
  bool isPad;
  uint8_t leftPadding;
  uint8_t rightPadding;
  T paddingValue;
};

struct BrcbRepeatParams {
  uint16_t dstBlkStride;
  uint16_t dstRepStride;
};

inline int64_t GetBlockIdx() { return model::core().index(); }
inline int64_t GetBlockNum() { return model::core().count(); }

template <class T>
class LocalTensor {
 public:
  explicit LocalTensor(const model::Local& place) : place_(place) { place_.type = kTypeOf<T>; }

  const model::Local& place() const { return place_; }

  LocalTensor operator[](uint32_t offset) const {
    LocalTensor moved = *this;
    moved.place_.offset_bits += int64_t{offset} * model::bits_of(kTypeOf<T>);
    return moved;
  }

  template <class U>
  LocalTensor<U> ReinterpretCast() const {
    return LocalTensor<U>(place_);
  }

  T GetValue(uint32_t index) const {
    T value;
    std::memcpy(&value, element(index, model::Access::kRead, "GetValue"), sizeof(T));
    return value;
  }

  void SetValue(uint32_t index, T value) const {
    std::memcpy(element(index, model::Access::kWrite, "SetValue"), &value, sizeof(T));
  }

 private:
  std::byte* element(uint32_t index, model::Access access, const char* call) const {
    model::core().issue(model::kScalar);
    return model::core().touch(place_, static_cast<int64_t>(index * sizeof(T)), sizeof(T), access, call);
  }

  model::Local place_;
};

// It has no SetValue, since the scalar cache is not coherent between cores.
template <class T>
class GlobalTensor {
 public:
  void SetGlobalBuffer(T* data, uint64_t count = std::numeric_limits<int64_t>::max() / sizeof(T)) {
    data_ = data;
    room_ = static_cast<int64_t>(count * sizeof(T));
  }

  std::byte* data() const { return reinterpret_cast<std::byte*>(data_); }
  int64_t room() const { return room_; }

  T GetValue(uint64_t index) const {
    model::require(reinterpret_cast<uintptr_t>(data_) % sizeof(T) == 0, "GetValue has a misaligned operand");
    model::core().issue(model::kScalar);
    model::core().touch(data() + index * sizeof(T), sizeof(T), model::Access::kRead);
    return data_[index];
  }

 private:
  T* data_ = nullptr;
  int64_t room_ = 0;
};

template <TPosition kPosition, int32_t kDepth>
class TQue {
  static_assert(kPosition == TPosition::VECIN || kPosition == TPosition::VECOUT);

 public:
  TQue() = default;
  TQue(const TQue&) = delete;
  TQue& operator=(const TQue&) = delete;
  ~TQue() { queue_.require_idle(); }

  template <class T>
  LocalTensor<T> AllocTensor() {
    return LocalTensor<T>(queue_.allocate());
  }
  template <class T>
  bool EnQue(const LocalTensor<T>& tensor) {
    queue_.enqueue(tensor.place());
    return true;
  }
  template <class T>
  LocalTensor<T> DeQue() {
    return LocalTensor<T>(queue_.dequeue());
  }
  template <class T>
  void FreeTensor(LocalTensor<T>& tensor) {
    queue_.release(tensor.place());
  }

 private:
  friend class TPipe;
  static constexpr bool kIn = kPosition == TPosition::VECIN;
  model::Queue queue_{kIn ? model::kLoad : model::kVector, kIn ? model::kVector : model::kStore, kDepth};
};

template <TPosition kPosition>
class TBuf {
 public:
  template <class T>
  LocalTensor<T> Get() {
    return LocalTensor<T>({buffer_});
  }

 private:
  friend class TPipe;
  model::Buffer* buffer_ = nullptr;
};

class TPipe {
 public:
  template <TPosition kPosition, int32_t kDepth>
  bool InitBuffer(TQue<kPosition, kDepth>& queue, uint8_t count, uint32_t bytes) {
    queue.queue_.reserve(count, bytes);
    return true;
  }
  template <TPosition kPosition>
  bool InitBuffer(TBuf<kPosition>& buffer, uint32_t bytes) {
    buffer.buffer_ = model::core().reserve(bytes);
    return true;
  }
  // Reserves nothing, so it gives the same id again.
  int8_t FetchEventID(HardEvent /*event*/) { return 0; }
};

template <pipe_t kPipe>
void PipeBarrier() {
  model::core().barrier(static_cast<model::Pipe>(kPipe));
}

constexpr model::Pipe source_of(HardEvent event) { return static_cast<model::Pipe>(static_cast<int>(event) / 8); }
constexpr model::Pipe target_of(HardEvent event) { return static_cast<model::Pipe>(static_cast<int>(event) % 8); }

template <HardEvent kEvent>
void SetFlag(int32_t id) {
  model::core().set_flag(source_of(kEvent), target_of(kEvent), id);
}
template <HardEvent kEvent>
void WaitFlag(int32_t id) {
  model::core().wait_flag(source_of(kEvent), target_of(kEvent), id);
}

template <class T>
void DataCopy(const LocalTensor<T>& to, const LocalTensor<T>& from, uint32_t count) {
  model::copy_within(to.place(), from.place(), count);
}
template <class T>
void DataCopy(const LocalTensor<T>& to, const GlobalTensor<T>& from, uint32_t count) {
  model::copy_in(to.place(), from.data(), from.room(), {1, model::rounded_down(kTypeOf<T>, count), 0, 0});
}
template <class T>
void DataCopy(const GlobalTensor<T>& to, const LocalTensor<T>& from, uint32_t count) {
  model::copy_out(to.data(), to.room(), from.place(), {1, model::rounded_down(kTypeOf<T>, count), 0, 0});
}

template <class T>
void DataCopyPad(const LocalTensor<T>& to, const GlobalTensor<T>& from, const DataCopyExtParams& extent,
                 const DataCopyPadExtParams<T>& padding) {
  model::require(!padding.isPad && padding.leftPadding == 0 && padding.rightPadding == 0, "the model does not pad");
  model::copy_in(to.place(), from.data(), from.room(),
                 {extent.blockCount, extent.blockLen, extent.srcStride, extent.dstStride});
}
template <class T>
void DataCopyPad(const GlobalTensor<T>& to, const LocalTensor<T>& from, const DataCopyExtParams& extent) {
  model::copy_out(to.data(), to.room(), from.place(),
                  {extent.blockCount, extent.blockLen, extent.dstStride, extent.srcStride});
}

#define MODEL_OF_ONE(call, what)                                                         \
  template <class T>                                                                     \
  void call(const LocalTensor<T>& out, const LocalTensor<T>& a, const int32_t& count) {  \
    model::compute(model::Arithmetic::what, #call, out.place(), {a.place()}, {}, count); \
  }
#define MODEL_OF_TWO(call, what)                                                                                 \
  template <class T>                                                                                             \
  void call(const LocalTensor<T>& out, const LocalTensor<T>& a, const LocalTensor<T>& b, const int32_t& count) { \
    model::compute(model::Arithmetic::what, #call, out.place(), {a.place()}, {b.place()}, count);                \
  }
#define MODEL_WITH_NUMBER(call, what)                                                                              \
  template <class T>                                                                                               \
  void call(const LocalTensor<T>& out, const LocalTensor<T>& a, const T& b, const int32_t& count) {                \
    model::compute(model::Arithmetic::what, #call, out.place(), {a.place()}, {{}, static_cast<double>(b)}, count); \
  }

MODEL_OF_ONE(Abs, kAbs)
MODEL_OF_ONE(Sqrt, kSqrt)
MODEL_OF_ONE(Ln, kLn)
MODEL_OF_ONE(Relu, kRelu)
MODEL_OF_ONE(Not, kNot)
MODEL_OF_TWO(Add, kAdd)
MODEL_OF_TWO(Mul, kMul)
MODEL_OF_TWO(Div, kDiv)
MODEL_WITH_NUMBER(Adds, kAdd)
MODEL_WITH_NUMBER(Muls, kMul)
MODEL_WITH_NUMBER(Mins, kMin)
MODEL_WITH_NUMBER(Maxs, kMax)

template <class T>
void Duplicate(const LocalTensor<T>& out, const T& value, const int32_t& count) {
  model::compute(model::Arithmetic::kDuplicate, "Duplicate", out.place(), {{}, static_cast<double>(value)}, {}, count);
}

template <class T, class U>
void Cast(const LocalTensor<T>& out, const LocalTensor<U>& in, const RoundMode& mode, uint32_t count) {
  model::cast(out.place(), in.place(), static_cast<model::Rounding>(mode), count);
}

template <class T, class U>
void Compare(const LocalTensor<U>& bits, const LocalTensor<T>& a, const LocalTensor<T>& b, CMPMODE mode,
             uint32_t count) {
  model::compare(bits.place(), a.place(), {b.place()}, mode, count);
}
template <class T, class U>
void CompareScalar(const LocalTensor<U>& bits, const LocalTensor<T>& a, T b, CMPMODE mode, uint32_t count) {
  model::compare(bits.place(), a.place(), {{}, static_cast<double>(b)}, mode, count);
}

template <class T, class U>
void Select(const LocalTensor<T>& out, const LocalTensor<U>& bits, const LocalTensor<T>& a, const LocalTensor<T>& b,
            SELMODE mode, uint32_t count) {
  model::require(mode == SELMODE::VSEL_TENSOR_TENSOR_MODE, "Select has the wrong mode for two tensors");
  model::select(out.place(), bits.place(), a.place(), {b.place()}, count);
}
template <class T, class U>
void Select(const LocalTensor<T>& out, const LocalTensor<U>& bits, const LocalTensor<T>& a, T b, SELMODE mode,
            uint32_t count) {
  model::require(mode == SELMODE::VSEL_TENSOR_SCALAR_MODE, "Select has the wrong mode for a scalar");
  model::select(out.place(), bits.place(), a.place(), {{}, static_cast<double>(b)}, count);
}

template <class T>
void ReduceMax(const LocalTensor<T>& out, const LocalTensor<T>& in, const LocalTensor<T>& scratch, int32_t count,
               bool with_index) {
  model::require(!with_index, "the model finds no index");
  model::reduce_max(out.place(), in.place(), scratch.place(), count);
}

template <class T>
void WholeReduceMax(const LocalTensor<T>& out, const LocalTensor<T>& in, int32_t mask, int32_t repeats,
                    int32_t out_stride, int32_t block_stride, int32_t repeat_stride, ReduceOrder /*order*/) {
  model::require(out_stride == 1 && block_stride == 1, "the model reduces only adjacent blocks");
  model::reduce_repeats(out.place(), in.place(), mask, repeats, repeat_stride);
}

template <class T>
void Brcb(const LocalTensor<T>& out, const LocalTensor<T>& in, uint8_t repeats, const BrcbRepeatParams& strides) {
  model::broadcast(out.place(), in.place(), repeats, strides.dstBlkStride, strides.dstRepStride);
}

}  // namespace AscendC
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)
