// Finds the OpenCL devices, with one more for each context that the caller brings, and puts each behind the back ends'
// interface: its memory, its limits, and what it leaves to the CPU.
#include "backends/device_list.hpp"
#include "backends/opencl/operations.hpp"
#include "backends/queued_schedule.hpp"
#include "backends/rows.hpp"
#include "runtime/system.hpp"

namespace nyb::opencl {
namespace {

constexpr cl_image_format kTexel{CL_RGBA, CL_SIGNED_INT32};

Owned<cl_mem> retained(cl_mem memory) {
  NYB_CL(clRetainMemObject, memory);
  return Owned<cl_mem>(memory);
}

class OpenClDevice final : public Accelerator {
 public:
  // With no context, the device makes its own when it is first used.
  OpenClDevice(nyb_device number, cl_device_id id, cl_context context) : number_(number), id_(id), given_(context) {}

  bool is_for(cl_device_id id, cl_context context) const { return id_ == id && given_ == context; }

  std::vector<KernelInfo> kernels() const override { return {std::begin(kKernels), std::end(kKernels)}; }

  bool has_layout(const Format& format, nyb_layout layout) const override {
    return layout == NYB_LAYOUT_ROWS || (layout == NYB_LAYOUT_TILES && format.family == NYB_FAMILY_GROUPS);
  }

  std::shared_ptr<DeviceMemory> allocate(int64_t bytes, std::optional<void*> /*stream*/) const override {
    return Memory::make(context().get(), new_buffer(bytes), bytes);
  }

  Tensor allocate_tensor(const TensorDesc& desc) const override {
    if (desc.storage != NYB_STORAGE_IMAGE || desc.bytes == 0) return Accelerator::allocate_tensor(desc);
    if (property<cl_bool>(CL_DEVICE_IMAGE_SUPPORT) == CL_FALSE)
      fail(DeviceName{number_}, " has no images (CL_DEVICE_IMAGE_SUPPORT); use a buffer");
    const ImageShape shape = context().image_shape(desc);
    if (const auto most = property<size_t>(CL_DEVICE_IMAGE2D_MAX_WIDTH); static_cast<size_t>(shape.width) > most) {
      fail(desc, " needs ", shape.width, " texels",
           shape.fold_bits == 0 ? "" : " in a row once it is folded to fit CL_DEVICE_IMAGE2D_MAX_HEIGHT",
           ", and the device's CL_DEVICE_IMAGE2D_MAX_WIDTH is ", most, "; a buffer holds it");
    }
    cl_image_desc described{};
    described.image_type = CL_MEM_OBJECT_IMAGE2D;
    described.image_width = shape.width;
    described.image_height = shape.height;
    Owned<cl_mem> texels = allocated(16 * shape.width * shape.height, [&](cl_context own) {
      return NYB_CL_MAKE(clCreateImage, own, cl_mem_flags{CL_MEM_READ_ONLY}, &kTexel, &described, nullptr);
    });
    Owned<cl_mem> table = new_buffer(desc.bytes - desc.placement.first_table);
    return Tensor::owning(desc,
                          Memory::make(context().get(), std::move(table), desc.bytes, {std::move(texels), shape}));
  }

  std::shared_ptr<DeviceMemory> adopt(cl_mem memory, cl_mem table) const {
    const auto get = library().clGetMemObjectInfo;
    const auto size_of = [&](cl_mem object, cl_mem_object_type type) {
      if (object == nullptr || info<cl_context>(get, object, CL_MEM_CONTEXT) != context().get() ||
          info<cl_mem_object_type>(get, object, CL_MEM_TYPE) != type) {
        fail("the memory must be a buffer, or a 2-D image and its table, in the context of ", DeviceName{number_});
      }
      return static_cast<int64_t>(info<size_t>(get, object, CL_MEM_SIZE));
    };
    if (table == nullptr) {
      const int64_t bytes = size_of(memory, CL_MEM_OBJECT_BUFFER);
      const auto known = Memory::over(memory);  // a buffer keeps one address, so that overlaps with it are detected
      return known ? known : Memory::make(context().get(), retained(memory), bytes);
    }
    size_of(memory, CL_MEM_OBJECT_IMAGE2D);
    const int64_t table_bytes = size_of(table, CL_MEM_OBJECT_BUFFER);
    const auto format = info<cl_image_format>(library().clGetImageInfo, memory, CL_IMAGE_FORMAT);
    if (format.image_channel_order != kTexel.image_channel_order ||
        format.image_channel_data_type != kTexel.image_channel_data_type) {
      fail("the image's format must be CL_RGBA and CL_SIGNED_INT32");
    }
    const auto extent = [&](cl_image_info which) {
      return static_cast<int64_t>(info<size_t>(library().clGetImageInfo, memory, which));
    };
    const int64_t width = extent(CL_IMAGE_WIDTH);
    const int64_t height = extent(CL_IMAGE_HEIGHT);
    return Memory::make(context().get(), retained(table), 16 * round_up(width, 2) * height + table_bytes,
                        {retained(memory), {.width = width, .height = height}});
  }

  void upload(const std::byte* from, std::span<std::byte> to, void* stream) const override {
    transfer(to, from, stream, library().clEnqueueWriteBuffer, library().clEnqueueWriteImage);
  }

  void download(std::span<const std::byte> from, std::byte* to, void* stream) const override {
    transfer({const_cast<std::byte*>(from.data()), from.size()}, to, stream, library().clEnqueueReadBuffer,
             library().clEnqueueReadImage);
  }

  void synchronize() const override {
    if (context_ == nullptr) return;
    const Fault fault = context().synchronize();
    if (fault.kind != Fault::kNone) within([&] { return join("on ", DeviceName{number_}); }, [&] { fault.raise(); });
  }

  bool copies(const Tensor& source, const TensorDesc& target) const override {
    return source.desc() == target && target.storage == NYB_STORAGE_BUFFER && source.strided() == nullptr;
  }

  bool quantizes_into(const TensorDesc& target) const override {
    constexpr cl_device_fp_config kExact = CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT | CL_FP_DENORM;
    return has_quantizer(*target.format) &&
           (property<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG) & kExact) == kExact;
  }

  void copy(const Tensor& source, const Tensor& target, const Threads& threads) const override {
    opencl::copy(source, target, queue(threads.stream()));
  }

  void quantize(const Array& values, const Tensor& target, void* stream) const override {
    opencl::quantize(values, target, queue(stream));
  }

  void dequantize(const Tensor& tensor, const Array& out, const Threads& threads) const override {
    decode(tensor, nullptr, NYB_OUT_OF_RANGE_ZERO, out, queue(threads.stream()));
  }

  void unary(nyb_unary_op op, const Array& x, const Array& out, const Threads& threads) const override {
    opencl::unary(op, x, out, queue(threads.stream()));
  }

  // Planning builds the programs, so that a run never has to.
  std::unique_ptr<Schedule> schedule_matmul(const MatmulSpec& spec, int /*threads*/) const override {
    if (spec.activations == NYB_ACTIVATIONS_EXACT)
      fail("OpenCL has no exact product; give x as floats, or move the weights to the CPU");
    int64_t bytes = 0;
    for (const TensorDesc& weights : spec.weights) {
      require_int_extents(weights, spec.rows);
      bytes = routing_bytes(spec.grouping, spec.rows, stacked_matrices(weights), kKernels[0].tile_rows);
      context().program(options_for(weights));
    }
    if (is_stacked(spec.grouping)) context().program(kElementwise);
    const auto run = [this, bytes, grouping = spec.grouping, choice = spec.out_of_range](
                         const Operands& operands, std::byte* workspace, void* stream) {
      multiply(operands, grouping, choice, {"the workspace", {workspace, static_cast<size_t>(bytes)}, number_},
               queue(stream));
    };
    const auto kernel = [rows = spec.usual_rows_each(), first = spec.weights.front()](nyb_format) {
      return KernelInfo(kernel_for(first, rows));
    };
    return std::make_unique<QueuedSchedule>(bytes, run, kernel);
  }

  std::unique_ptr<Schedule> schedule_gather(const GatherSpec& spec, int /*threads*/) const override {
    context().program(options_for(spec.weights));
    return std::make_unique<QueuedSchedule>(
        0, [this, out_of_range = spec.out_of_range](const Operands& operands, std::byte* /*workspace*/, void* stream) {
          if (operands.out.shape().elements() > 0)
            decode(operands.weights, &operands.input, out_of_range, operands.out, queue(stream));
        });
  }

  std::vector<Trial> trials_for(const TensorDesc& weights, const MatmulSpec& spec) const override {
    return product_trials(weights, spec);
  }

  void aside(const std::function<void(void* stream)>& work) const override { work(context().aside_queue()); }

 private:
  template <class T>
  T property(cl_device_info which) const {
    return info<T>(library().clGetDeviceInfo, id_, which);
  }

  Queue queue(void* stream) const { return {context(), context().queue(stream)}; }

  // Makes the context at its first use. Refuses the child of a fork.
  Context& context() const {
    if (os::process_id() != process_) {
      fail<NYB_ERROR_DEVICE>(
          "OpenCL was started before this process was forked, and cannot be used after; spawn a new one");
    }
    if (Context* made = context_) return *made;
    const std::scoped_lock lock(mutex_);
    if (context_ != nullptr) return *context_;
    const cl_context_properties platform[] = {
        CL_CONTEXT_PLATFORM, reinterpret_cast<cl_context_properties>(property<cl_platform_id>(CL_DEVICE_PLATFORM)), 0};
    if (given_ != nullptr) NYB_CL(clRetainContext, given_);
    Owned<cl_context> held(given_ != nullptr ? given_
                                             : NYB_CL_MAKE(clCreateContext, &platform[0], 1U, &id_, nullptr, nullptr));
    context_ = within([&] { return join("cannot start ", DeviceName{number_}); },
                      [&] { return new Context(std::move(held), id_); });
    return *context_;
  }

  template <class Make>
  Owned<cl_mem> allocated(int64_t bytes, Make make) const {
    cl_context own = context().get();
    return within([&] { return join("cannot allocate ", bytes, " bytes on ", DeviceName{number_}); },
                  [&] { return Owned<cl_mem>(make(own)); });
  }

  Owned<cl_mem> new_buffer(int64_t bytes) const {
    if (const auto most = property<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE); static_cast<cl_ulong>(bytes) > most) {
      fail<NYB_ERROR_MEMORY>("cannot allocate ", bytes, " bytes on ", DeviceName{number_},
                             "; its limit for one buffer is ", most, " (CL_DEVICE_MAX_MEM_ALLOC_SIZE)");
    }
    if (bytes == 0) return nullptr;
    return allocated(bytes, [&](cl_context own) {
      return NYB_CL_MAKE(clCreateBuffer, own, cl_mem_flags{CL_MEM_READ_WRITE}, static_cast<size_t>(bytes), nullptr);
    });
  }

  // Waits for the copy. `on_buffer` and `on_image` are OpenCL's two functions that write, or the two that read.
  template <class Byte>
  void transfer(std::span<std::byte> placed, Byte* host, void* stream, auto on_buffer, auto on_image) const {
    const auto [memory, offset] = Memory::of(context().get(), Array("the memory", placed, number_));
    const Image& image = memory.image();
    const Context::HeldQueue held = context().queue(stream);
    cl_command_queue queue = held.get();
    const ImageShape& shape = image.shape;
    const size_t tile_bytes = shape.panels * shape.panel_bytes;
    if (image.texels) {
      if (offset != 0 || tile_bytes == 0 || placed.size() <= tile_bytes)
        fail("an image is copied only whole, and only if nybble made it");
      if constexpr (!std::is_const_v<Byte>)
        std::fill_n(host, tile_bytes, std::byte{0});  // the texels may stop short of the padding
      const size_t row_bytes = shape.panel_bytes << shape.fold_bits;
      const auto copy_rows = [&](size_t first, size_t count, size_t width) {
        const size_t origin[3] = {0, first, 0};
        const size_t region[3] = {width, count, 1};
        check(on_image(queue, image.texels.get(), CL_TRUE, origin, region, count == 1 ? 0 : row_bytes, 0,
                       host + first * row_bytes, 0, nullptr, nullptr),
              "the copy of an image");
      };
      const size_t full_rows = tile_bytes / row_bytes;
      copy_rows(0, full_rows, shape.width);
      if (const size_t rest = tile_bytes % row_bytes; rest > 0) copy_rows(full_rows, 1, rest / 16);
    }
    check(on_buffer(queue, memory.buffer(), CL_TRUE, offset, placed.size() - tile_bytes, host + tile_bytes, 0, nullptr,
                    nullptr),
          "the copy of a buffer");
    NYB_CL(clFinish, queue);  // a blocking write need only have read the host's memory
  }

  nyb_device number_;
  cl_device_id id_;
  cl_context given_;
  int64_t process_ = os::process_id();  // a driver may start threads as soon as it lists its devices
  mutable std::mutex mutex_;
  mutable std::atomic<Context*> context_ = nullptr;  // never destroyed
};

// Says why the kernels cannot run on a device, or gives an empty text if they can.
std::string why_unfit(cl_device_id id) {
  const auto get = library().clGetDeviceInfo;
  const std::string language = text_info(get, id, CL_DEVICE_OPENCL_C_VERSION);
  if (language < "OpenCL C 1.2") return join("it has ", quote(language), ", and nybble needs OpenCL C 1.2");
  if (info<cl_bool>(get, id, CL_DEVICE_COMPILER_AVAILABLE) == CL_FALSE) return "it has no compiler";
  if (info<cl_bool>(get, id, CL_DEVICE_ENDIAN_LITTLE) == CL_FALSE) return "it is big-endian";
  if (text_info(get, id, CL_DEVICE_PROFILE) != "FULL_PROFILE" &&
      text_info(get, id, CL_DEVICE_EXTENSIONS).find("cles_khr_int64") == std::string::npos) {
    return "it has no 64-bit integers";
  }
  // The full profile promises these two, and the embedded one does not.
  constexpr cl_device_fp_config kFloats = CL_FP_ROUND_TO_NEAREST | CL_FP_INF_NAN;
  if ((info<cl_device_fp_config>(get, id, CL_DEVICE_SINGLE_FP_CONFIG) & kFloats) != kFloats)
    return "its floats do not round to nearest, or have no infinity and NaN";
  if (info<size_t>(get, id, CL_DEVICE_MAX_PARAMETER_SIZE) < 1024)
    return "its kernels take less than 1024 bytes of arguments (CL_DEVICE_MAX_PARAMETER_SIZE)";
  return "";
}

std::optional<nyb_device> find(const DeviceList& list, cl_context context, cl_device_id id) {
  nyb_device number = NYB_OPENCL;
  for (const DeviceList::Entry& entry : list.entries()) {
    if (static_cast<const OpenClDevice*>(entry.device)->is_for(id, context)) return number;
    ++number;
  }
  return std::nullopt;
}

nyb_device add(DeviceList& list, cl_device_id id, cl_context context) {
  const auto number = static_cast<nyb_device>(NYB_OPENCL + list.entries().size());
  DeviceList::Entry entry;
  try {
    entry.unfit = why_unfit(id);
  } catch (const Error& error) {  // one broken driver must not hide the others
    entry.unfit = error.what();
  }
  entry.device = new OpenClDevice(number, id, context);
  list.add(entry);
  return number;
}

// GPUs come first, so that "opencl" names a GPU whenever the machine has one.
DeviceList* find_devices() {
  auto* list = new DeviceList(library().missing);
  if (!list->missing.empty()) return list;
  list->missing = "the OpenCL loader finds no device; install your GPU's OpenCL driver, or PoCL for the CPU";
  std::array<cl_platform_id, 32> platforms{};
  library().clGetPlatformIDs(platforms.size(), platforms.data(), nullptr);
  for (const cl_device_type type : {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ACCELERATOR, CL_DEVICE_TYPE_CPU}) {
    for (cl_platform_id platform : platforms) {
      std::array<cl_device_id, 32> ids{};
      if (platform != nullptr) library().clGetDeviceIDs(platform, type, ids.size(), ids.data(), nullptr);
      for (cl_device_id id : ids) {
        if (id != nullptr && !find(*list, nullptr, id) && !list->is_full()) add(*list, id, nullptr);
      }
    }
  }
  return list;
}

DeviceList& growing_list() {
  static DeviceList& found = *find_devices();
  return found;
}

}  // namespace

const DeviceList& device_list() { return growing_list(); }

nyb_device adopt_context(void* context, void* device_id) {
  if (!library().missing.empty()) fail<NYB_ERROR_DEVICE>(library().missing);
  if (context == nullptr || device_id == nullptr) fail("the OpenCL context or device is NULL");
  auto* given = static_cast<cl_context>(context);
  auto* id = static_cast<cl_device_id>(device_id);
  std::vector<cl_device_id> members(info<cl_uint>(library().clGetContextInfo, given, CL_CONTEXT_NUM_DEVICES));
  NYB_CL(clGetContextInfo, given, CL_CONTEXT_DEVICES, members.size() * sizeof(void*), members.data(), nullptr);
  if (std::ranges::count(members, id) == 0) fail("the OpenCL device is not one of the context's");

  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::optional<nyb_device> number = find(device_list(), given, id);
  if (!number) {
    if (device_list().is_full())
      fail("there are ", kDevicesPerKind, " OpenCL devices and contexts already, which is the limit");
    NYB_CL(clRetainContext, given);
    number = add(growing_list(), id, given);
  }
  device_of(*number);
  return *number;
}

std::shared_ptr<DeviceMemory> adopt_memory(nyb_device device, void* memory, void* table) {
  if (device - device % kDevicesPerKind != NYB_OPENCL) fail(DeviceName{device}, " is not an OpenCL device");
  return static_cast<const OpenClDevice&>(device_of(device))
      .adopt(static_cast<cl_mem>(memory), static_cast<cl_mem>(table));
}

}  // namespace nyb::opencl
