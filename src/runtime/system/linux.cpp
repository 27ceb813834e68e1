// Linux's parts of system.hpp and posix.hpp, but for the counting of processors, which linux_limits.hpp describes.
#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "core/error.hpp"
#include "runtime/system/linux_limits.hpp"
#include "runtime/system/posix.hpp"

namespace nyb::os {

// A file that has no name is given one by linking to its entry in this folder.
constexpr const char* kOpenFiles = "/proc/self/fd/";

int open_unnamed(const std::filesystem::path& folder, mode_t mode) {
  return access(kOpenFiles, X_OK) == 0 ? open(folder.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode) : -1;
}

bool give_name(int unnamed, const std::filesystem::path& name) {
  return linkat(AT_FDCWD, join(kOpenFiles, unnamed).c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

bool flush(int file) { return fsync(file) == 0; }

void Draft::start_flushing() const { sync_file_range(static_cast<int>(file_), 0, 0, SYNC_FILE_RANGE_WRITE); }

void prefer_huge_pages(void* pages, size_t bytes) { madvise(pages, bytes, MADV_HUGEPAGE); }

int useful_threads() { return threads_within_limits(allowed_processors(), "/"); }

#if defined(__x86_64__)
// Linux refuses if a thread has a signal stack that is too small for the registers. Kernels before 5.16 do not know the
// request.
bool permit_amx() {
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
  constexpr long kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__aarch64__)
bool has_dot_products() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

bool has_i8mm() {
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  return (getauxval(AT_HWCAP2) & kI8mm) != 0;
}
#endif

std::span<const char* const> opencl_loaders() {
  static constexpr std::array kNames{"libOpenCL.so.1", "libOpenCL.so"};  // Android has only the second
  return kNames;
}

}  // namespace nyb::os
