// A CUDA device behind the back ends' interface: its memory, its faults, and the errors of the runtime.
#include <atomic>
#include <list>
#include <mutex>

#include "backends/cuda/operations.cuh"
#include "backends/cuda/ops/search.cuh"
#include "backends/cuda/weights.cuh"
#include "backends/device_list.hpp"
#include "backends/queued_schedule.hpp"

namespace nyb::cuda {
namespace {

// The pool of stream-ordered memory keeps this much for the next call, rather than give it back to the driver.
constexpr uint64_t kKeptPoolBytes = 256 << 20;

// Makes a device current, and puts the caller's back.
class Current {
 public:
  explicit Current(int index) {
    if (cudaGetDevice(&previous_) == cudaSuccess && previous_ == index) previous_ = -1;
    if (previous_ != -1) status_ = cudaSetDevice(index);
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() {
    if (previous_ != -1) cudaSetDevice(previous_);
  }

  cudaError_t status() const { return status_; }

 private:
  int previous_ = 0;
  cudaError_t status_ = cudaSuccess;
};

// While it lives, this thread's calls that belong to no stream do not spoil a graph that someone is capturing.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// The query fails for the default stream while a stream that waits for it is being captured. The default stream then
// takes no work either, so that counts as capturing.
bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status) == cudaSuccess)
    return status != cudaStreamCaptureStatusNone;
  cudaGetLastError();
  return true;
}

// A stream that is being captured may free only what its graph allocated. Other memory waits here for synchronize().
struct Leftovers {
  std::mutex mutex;
  std::list<void*> blocks;
};

class Memory final : public DeviceMemory {
 public:
  Memory(int index, int64_t bytes, std::optional<void*> stream, cudaMemPool_t pool, Leftovers& leftovers)
      : index_(index), stream_(stream), leftovers_(leftovers) {
    if (bytes == 0) return;
    const OutsideCapture outside;
    in_graph_ = stream && is_capturing(*stream);
    void** data = &block_.front();
    const cudaError_t status = stream ? cudaMallocFromPoolAsync(data, bytes, pool, static_cast<cudaStream_t>(*stream))
                                      : cudaMalloc(data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      fail<NYB_ERROR_MEMORY>("cannot allocate ", bytes, " bytes on ", DeviceName{NYB_CUDA + index});
    }
    nybble::cuda::detail::check(status, "the allocation", __FILE__, __LINE__);
  }

  // A device that has failed, or a runtime that is shutting down, has let go of the memory already.
  ~Memory() override {
    void* data = block_.front();
    if (data == nullptr) return;
    const Current current(index_);
    const OutsideCapture outside;
    if (stream_ && !in_graph_ && is_capturing(*stream_)) {
      const std::scoped_lock lock(leftovers_.mutex);
      leftovers_.blocks.splice(leftovers_.blocks.end(), block_);
    } else if ((stream_ ? cudaFreeAsync(data, static_cast<cudaStream_t>(*stream_)) : cudaFree(data)) != cudaSuccess) {
      cudaGetLastError();
    }
  }

  std::byte* data() const override { return static_cast<std::byte*>(block_.front()); }

 private:
  int index_;
  std::optional<void*> stream_;
  Leftovers& leftovers_;
  bool in_graph_ = false;
  std::list<void*> block_{nullptr};  // a list, so that the destructor can hand it over without allocating
};

class CudaDevice final : public Accelerator {
 public:
  CudaDevice(int index, int multiprocessors) : index_(index), multiprocessors_(multiprocessors) {}

  std::vector<KernelInfo> kernels() const override { return cuda::kernels(); }

  bool has_layout(const Format& format, nyb_layout layout) const override {
    const bool has_codes = format.is_gguf_quant() || (format.is_affine() && format.code_bits <= 8);
    return layout == NYB_LAYOUT_ROWS || (layout == NYB_LAYOUT_PACKED && has_codes && computes_on(format));
  }

  int64_t panel_bytes(const TensorDesc& desc) const override {
    const Weights weights = Weights::of(desc);
    const int64_t heads = weights.family == Weights::kAffine ? weights.heads : 0;
    return desc.k() == 0 ? 0 : weights.heads_at + checked_product(heads, kPanelRows * weights.packing.head_bytes);
  }

  std::shared_ptr<DeviceMemory> allocate(int64_t bytes, std::optional<void*> stream) const override {
    std::shared_ptr<DeviceMemory> memory;
    on(nullptr,
       [&](const Queue& /*queue*/) { memory = std::make_shared<Memory>(index_, bytes, stream, pool_, leftovers_); });
    return memory;
  }

  void upload(const std::byte* from, std::span<std::byte> to, void* stream) const override {
    transfer(to.data(), from, to.size(), stream);
  }

  void download(std::span<const std::byte> from, std::byte* to, void* stream) const override {
    transfer(to, from.data(), from.size(), stream);
  }

  void synchronize() const override {
    if (!started_) return;
    on(nullptr, [&](const Queue& queue) {
      const std::scoped_lock lock(mutex_, leftovers_.mutex);
      NYBBLE_CUDA_CHECK(cudaDeviceSynchronize());
      for (; !leftovers_.blocks.empty(); leftovers_.blocks.pop_front())
        NYBBLE_CUDA_CHECK(cudaFree(leftovers_.blocks.front()));
      Fault fault;
      NYBBLE_CUDA_CHECK(cudaMemcpy(&fault, queue.fault, sizeof(fault), cudaMemcpyDeviceToHost));
      if (fault.kind == Fault::kNone) return;
      // A kernel that another thread has launched since may still have been writing it.
      NYBBLE_CUDA_CHECK(cudaDeviceSynchronize());
      NYBBLE_CUDA_CHECK(cudaMemcpy(&fault, queue.fault, sizeof(fault), cudaMemcpyDeviceToHost));
      clear_fault();
      within([&] { return join("on ", DeviceName{NYB_CUDA + index_}); }, [&] { fault.raise(); });
    });
  }

  bool copies(const Tensor& /*source*/, const TensorDesc& /*target*/) const override { return true; }
  bool quantizes_into(const TensorDesc& target) const override {
    return target.layout == NYB_LAYOUT_ROWS && has_quantizer(target.format->id);
  }

  void copy(const Tensor& source, const Tensor& target, const Threads& threads) const override {
    const TensorDesc& desc = source.desc();
    if (const Array* strided = source.strided())
      return dequantize(source, strided->dense_at(target.writable_data(), desc.device), threads);
    on(threads.stream(), [&](const Queue& queue) {
      if (desc.layout != target.desc().layout)
        return (desc.layout == NYB_LAYOUT_ROWS ? pack : unpack)(source, target, queue);
      NYBBLE_CUDA_CHECK(
          cudaMemcpyAsync(target.writable_data(), source.data(), desc.bytes, cudaMemcpyDeviceToDevice, queue.stream));
    });
  }

  std::optional<KeyRange> range_of(const Array& values, void* stream) const override {
    KeyRange range;
    if (values.shape().elements() == 0) return range;
    const auto memory = allocate(sizeof(range), stream);
    transfer(memory->data(), reinterpret_cast<std::byte*>(&range), sizeof(range), stream);
    on(stream, [&](const Queue& queue) { extend_range(values, reinterpret_cast<KeyRange*>(memory->data()), queue); });
    transfer(reinterpret_cast<std::byte*>(&range), memory->data(), sizeof(range), stream);
    return range;
  }

  void quantize(const Array& values, const Tensor& target, void* stream) const override {
    on(stream, [&](const Queue& queue) { cuda::quantize(values, target, queue); });
  }

  bool searches(const Format& format) const override { return format.is_gguf_quant(); }

  bool search(const SearchJob& job, void* stream) const override {
    const auto workspace = allocate(search_workspace_bytes(job), stream);
    bool sound = false;
    on(stream, [&](const Queue& queue) { sound = cuda::search(job, workspace->data(), queue.stream); });
    return sound;
  }

  void dequantize(const Tensor& tensor, const Array& out, const Threads& threads) const override {
    on(threads.stream(), [&](const Queue& queue) { decode(tensor, nullptr, NYB_OUT_OF_RANGE_ZERO, out, queue); });
  }

  void unary(nyb_unary_op op, const Array& x, const Array& out, const Threads& threads) const override {
    on(threads.stream(), [&](const Queue& queue) { cuda::unary(op, x, out, queue); });
  }

  std::unique_ptr<Schedule> schedule_matmul(const MatmulSpec& spec, int /*threads*/) const override {
    const ProductPlan plan = plan_for(spec);
    int64_t bytes = 0;
    for (const TensorDesc& weights : spec.weights) bytes = std::max(bytes, plan.workspace_bytes(weights, spec.rows));
    const auto kernel = [plan, rows = spec.usual_rows_each(), first = spec.weights.front()](nyb_format x) {
      return plan.kernel_for(first, rows, x);
    };
    return schedule(bytes, std::bind_front(&ProductPlan::run, plan), kernel);
  }

  std::unique_ptr<Schedule> schedule_gather(const GatherSpec& spec, int /*threads*/) const override {
    return schedule(
        0, [out_of_range = spec.out_of_range](const Operands& operands, std::byte* /*workspace*/, const Queue& queue) {
          if (operands.out.shape().elements() > 0)
            decode(operands.weights, &operands.input, out_of_range, operands.out, queue);
        });
  }

  std::unique_ptr<Schedule> schedule_mlp(const MlpSpec& spec, int /*threads*/) const override {
    const MlpPlan plan(spec, multiprocessors_);
    return schedule(plan.workspace_bytes(), std::bind_front(&MlpPlan::run, plan),
                    std::bind_front(&MlpPlan::kernel_for, plan));
  }

  bool accumulates() const override { return true; }
  std::vector<MatmulSpec> products_of(const MlpSpec& spec) const override { return MlpPlan::products(spec); }

  std::vector<Trial> trials_for(const TensorDesc& weights, const MatmulSpec& spec) const override {
    return plan_for(spec).trials(weights, spec);
  }

  void aside(const std::function<void(void* stream)>& work) const override {
    on(nullptr, [&](const Queue& /*queue*/) {
      const OutsideCapture outside;
      work(own_stream_);
    });
  }

 private:
  ProductPlan plan_for(const MatmulSpec& spec) const {
    return {spec.grouping, spec.out_of_range, multiprocessors_, spec.kernel};
  }

  // Calls work(queue) with this device current.
  template <class Work>
  void on(void* stream, Work work) const {
    try {
      const Current current(index_);
      nybble::cuda::detail::check(current.status(), "cudaSetDevice", __FILE__, __LINE__);
      if (!started_) start();
      work(Queue{static_cast<cudaStream_t>(stream), stream == own_stream_ ? fault_ + 1 : fault_});
    } catch (const nybble::cuda::Error& error) {
      throw Error(error.code() == cudaErrorMemoryAllocation ? NYB_ERROR_MEMORY : NYB_ERROR_DEVICE,
                  join("on ", DeviceName{NYB_CUDA + index_}, ": ", error.what()));
    }
  }

  void transfer(std::byte* to, const std::byte* from, size_t bytes, void* stream) const {
    on(stream, [&](const Queue& queue) {
      NYBBLE_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue.stream));
      NYBBLE_CUDA_CHECK(cudaStreamSynchronize(queue.stream));
    });
  }

  // Planning starts the device, so that a run never has to.
  template <class Work>
  std::unique_ptr<Schedule> schedule(int64_t workspace_bytes, Work work,
                                     QueuedSchedule::KernelFor kernel = nullptr) const {
    on(nullptr, [](const Queue& /*queue*/) {});
    const auto run = [this, work](const Operands& operands, std::byte* workspace, void* stream) {
      on(stream, [&](const Queue& queue) { work(operands, workspace, queue); });
    };
    return std::make_unique<QueuedSchedule>(workspace_bytes, run, std::move(kernel));
  }

  // Makes the pool, the stream and the fault records, which are never freed. If a part fails, the next call resumes.
  void start() const {
    const std::scoped_lock lock(mutex_);
    if (started_) return;
    const OutsideCapture outside;
    if (pool_ == nullptr) {
      cudaMemPoolProps properties{};
      properties.allocType = cudaMemAllocationTypePinned;
      properties.location = {cudaMemLocationTypeDevice, index_};
      NYBBLE_CUDA_CHECK(cudaMemPoolCreate(&pool_, &properties));
    }
    uint64_t kept = kKeptPoolBytes;
    NYBBLE_CUDA_CHECK(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &kept));
    if (own_stream_ == nullptr) NYBBLE_CUDA_CHECK(cudaStreamCreateWithFlags(&own_stream_, cudaStreamNonBlocking));
    if (fault_ == nullptr) NYBBLE_CUDA_CHECK(cudaMalloc(reinterpret_cast<void**>(&fault_), 2 * sizeof(Fault)));
    clear_fault();
    started_ = true;
  }

  // This uses a stream of its own, since the default one may not be used during a capture.
  void clear_fault() const {
    NYBBLE_CUDA_CHECK(cudaMemsetAsync(fault_, 0, sizeof(Fault), own_stream_));
    NYBBLE_CUDA_CHECK(cudaStreamSynchronize(own_stream_));
  }

  int index_;
  int multiprocessors_;
  mutable std::mutex mutex_;
  mutable std::atomic<bool> started_ = false;
  mutable cudaMemPool_t pool_ = nullptr;
  mutable cudaStream_t own_stream_ = nullptr;
  mutable Fault* fault_ = nullptr;  // a second record follows it for own_stream_, and is never read
  mutable Leftovers leftovers_;
};

std::string version_name(int version) { return join(version / 1000, '.', version % 1000 / 10); }

std::string why_none(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "the NVIDIA driver (libcuda.so.1) is not installed";
  if (status == cudaErrorInsufficientDriver) {
    return join("the NVIDIA driver is for CUDA ", version_name(driver), ", and this nybble was built with ",
                version_name(CUDART_VERSION), "; update the driver");
  }
  if (status == cudaSuccess || status == cudaErrorNoDevice)
    return "the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES";
  return join("the NVIDIA driver does not start (", cudaGetErrorName(status), ": ", cudaGetErrorString(status), ')');
}

DeviceList::Entry entry_for(int index) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    cudaDeviceGetAttribute(&value, which, index);
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8)
    return {nullptr, join("its compute capability is ", major, '.', attribute(cudaDevAttrComputeCapabilityMinor),
                          ", and nybble needs 8.0 or later")};
  if (attribute(cudaDevAttrMemoryPoolsSupported) == 0)
    return {nullptr, "it has no stream-ordered memory pools, which nybble needs"};
  return {new CudaDevice(index, attribute(cudaDevAttrMultiProcessorCount)), ""};
}

}  // namespace

const DeviceList& device_list() {
  static const DeviceList& taken = *[] {
    auto* found = new DeviceList;
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess || count == 0) found->missing = why_none(status);
    for (int index = 0; status == cudaSuccess && index < count && !found->is_full(); ++index)
      found->add(entry_for(index));  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks)
    if (status != cudaSuccess) cudaGetLastError();
    return found;
  }();
  return taken;
}

}  // namespace nyb::cuda
