// Keeps compiled programs in files from one process to the next. There is a file for each program on each device, with
// a checksum, all that the binary was made from (its *origin*), and the binary. A new driver or new source replaces the
// file, so the cache does not grow with them. Whatever goes wrong costs only a compilation.
#include <fstream>
#include <iomanip>
#include <vector>

#include "backends/opencl/program.hpp"
#include "runtime/atomic_file.hpp"

namespace nyb::opencl {
namespace {

namespace fs = std::filesystem;

constexpr int kDigestSize = 16;

std::string digest_of(std::string_view bytes) {
  return join(std::hex, std::setfill('0'), std::setw(kDigestSize), std::hash<std::string_view>()(bytes));
}

// The folder for the cache, or an empty path if there is to be no cache.
fs::path chosen_folder() {
  if (fs::path named; os::read_path_variable("NYBBLE_OPENCL_CACHE", named)) return named;
  const fs::path caches = os::cache_folder();
  return caches.empty() ? caches : caches / "nybble" / "opencl";
}

// A program has a place for each device of its context, and ours is the one that it was built for.
std::string binary_of(cl_program program, cl_device_id device) {
  const auto count = info<cl_uint>(library().clGetProgramInfo, program, CL_PROGRAM_NUM_DEVICES);
  std::vector<cl_device_id> devices(count);
  std::vector<size_t> sizes(count);
  NYB_CL(clGetProgramInfo, program, CL_PROGRAM_DEVICES, count * sizeof(void*), devices.data(), nullptr);
  NYB_CL(clGetProgramInfo, program, CL_PROGRAM_BINARY_SIZES, count * sizeof(size_t), sizes.data(), nullptr);
  std::vector<std::string> binaries(count);
  std::vector<char*> places(count);
  for (size_t i = 0; i < count; ++i) places[i] = binaries[i].assign(sizes[i], '\0').data();
  NYB_CL(clGetProgramInfo, program, CL_PROGRAM_BINARIES, count * sizeof(char*), places.data(), nullptr);
  for (size_t i = 0; i < count; ++i) {
    if (devices[i] == device) return std::move(binaries[i]);
  }
  return "";
}

// Gives a program that is ready to run, or null if the file has no sound binary from this `origin` that the driver
// accepts. Drivers trust a binary, and may crash on a damaged one, so none reaches them unchecked.
Owned<cl_program> load(const fs::path& path, const std::string& origin, cl_context context, cl_device_id device,
                       const std::string& options) {
  std::error_code missing;
  if (!fs::is_regular_file(path, missing)) return nullptr;
  std::ostringstream file;
  file << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string contents = file.str();
  if (contents.size() <= kDigestSize + origin.size()) return nullptr;
  const std::string_view checked = std::string_view(contents).substr(kDigestSize);
  if (!checked.starts_with(origin) || !contents.starts_with(digest_of(checked))) return nullptr;

  const size_t size = checked.size() - origin.size();
  const auto* binary = reinterpret_cast<const unsigned char*>(&checked[origin.size()]);
  Owned<cl_program> program(library().clCreateProgramWithBinary(context, 1, &device, &size, &binary, nullptr, nullptr));
  if (!program || library().clBuildProgram(program.get(), 1, &device, options.c_str(), nullptr, nullptr) != CL_SUCCESS)
    return nullptr;
  return program;
}

// The file takes its name only once it is whole, so of several writers one wins, and a reader sees old or new.
void store(const fs::path& path, const std::string& origin, cl_program built, cl_device_id device) {
  try {
    // The file is opened first, since a driver may take long to give a binary that could not be kept.
    const std::u8string utf8 = path.u8string();
    AtomicFile file({utf8.begin(), utf8.end()}, os::Access::kPrivate);
    const std::string checked = origin + binary_of(built, device);
    const std::string contents = digest_of(checked) + checked;
    file.write(std::as_bytes(std::span(contents)));
    file.commit();
  } catch (const std::runtime_error&) {  // a folder that is read-only or full, or a driver that gives no binary
  }
}

Owned<cl_program> compile(cl_context context, cl_device_id device, const char* source, const std::string& options) {
  Owned<cl_program> program(NYB_CL_MAKE(clCreateProgramWithSource, context, 1U, &source, nullptr));
  const cl_int status = library().clBuildProgram(program.get(), 1, &device, options.c_str(), nullptr, nullptr);
  if (status == CL_SUCCESS) return program;
  fail<NYB_ERROR_DEVICE>("the OpenCL compiler failed with status ", status, ":\n",
                         text_info(library().clGetProgramBuildInfo, program.get(), device, CL_PROGRAM_BUILD_LOG));
}

}  // namespace

Owned<cl_program> cached_program(cl_context context, cl_device_id device, const std::string& source,
                                 const std::string& options) {
  const fs::path folder = chosen_folder();
  // A binary is code that this process will run, so nobody else may be able to write it.
  if (folder.empty() || !os::make_private_folder(folder)) return compile(context, device, source.c_str(), options);
  auto* platform = info<cl_platform_id>(library().clGetDeviceInfo, device, CL_DEVICE_PLATFORM);
  const auto of_platform = [&](cl_uint which) { return text_info(library().clGetPlatformInfo, platform, which); };
  const auto of_device = [&](cl_uint which) { return text_info(library().clGetDeviceInfo, device, which); };
  const std::string name = join(of_platform(CL_PLATFORM_NAME), '\n', of_device(CL_DEVICE_NAME), '\n', options, '\n');
  const fs::path path = folder / (digest_of(name) + ".bin");
  const std::string origin = join(name, of_platform(CL_PLATFORM_VERSION), '\n', of_device(CL_DEVICE_VERSION), '\n',
                                  of_device(CL_DRIVER_VERSION), '\n', source, '\0');
  if (Owned<cl_program> loaded = load(path, origin, context, device, options)) return loaded;
  Owned<cl_program> program = compile(context, device, source.c_str(), options);
  store(path, origin, program.get(), device);
  return program;
}

}  // namespace nyb::opencl
