// macOS's parts of system.hpp and posix.hpp.
#include <fcntl.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string_view>

#include "core/error.hpp"
#include "runtime/system/posix.hpp"

namespace nyb::os {
namespace {

// Gives zeros if this release of macOS does not know the name.
template <class Value = int32_t>
Value setting(const char* name) {
  Value value{};
  size_t bytes = sizeof(value);
  return sysctlbyname(name, &value, &bytes, nullptr, 0) == 0 ? value : Value{};
}

}  // namespace

// macOS has no files without a name, no huge pages on request and no affinity masks.
int open_unnamed(const std::filesystem::path& /*folder*/, mode_t /*mode*/) { return -1; }

bool give_name(int /*unnamed*/, const std::filesystem::path& /*name*/) {
  errno = ENOTSUP;
  return false;
}

void prefer_huge_pages(void* /*pages*/, size_t /*bytes*/) {}
void unbind(pthread_t /*thread*/) noexcept {}

// Here fsync leaves the bytes in the drive's cache. It is all that a network's file systems offer.
bool flush(int file) { return fcntl(file, F_FULLFSYNC) != -1 || fsync(file) == 0; }

void Draft::start_flushing() const {}

// Apple's chips have levels of cores. A share on an efficiency core would keep all the others waiting.
int useful_threads() {
  int cores = 0;
  for (int level = 0; level < setting("hw.nperflevels"); ++level) {
    const auto name = setting<std::array<char, 64>>(join("hw.perflevel", level, ".name").c_str());
    if (level == 0 || std::string_view(name.data()) != "Efficiency") {
      cores += setting(join("hw.perflevel", level, ".physicalcpu").c_str());
    }
  }
  return cores > 0 ? cores : std::max(threads_for(setting("hw.physicalcpu"), setting("hw.logicalcpu")), 1);
}

#if defined(__x86_64__)
bool permit_amx() { return false; }
#elif defined(__aarch64__)
bool has_dot_products() { return true; }  // every Mac with an Arm processor has them
bool has_i8mm() { return setting("hw.optional.arm.FEAT_I8MM") != 0; }
#endif

std::span<const char* const> opencl_loaders() {
  static constexpr std::array kNames{"/System/Library/Frameworks/OpenCL.framework/OpenCL"};
  return kNames;
}

}  // namespace nyb::os
