// All that the library asks of the operating system. The folder system/ has the answers: posix.cpp has those that Linux
// and macOS share, and linux*.cpp, macos.cpp and windows*.cpp have the rest.
#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "core/error.hpp"

namespace nyb::os {

// ---- Files. A path in a string is as the C API takes it, and a failure throws an Error that names it. ----

std::filesystem::path path_of(const std::string& path);

// Refuses a path that names a pipe, a device or the like.
[[noreturn]] inline void fail_irregular(std::string_view what, const std::string& path) {
  throw Error(NYB_ERROR_IO, join(what, ' ', quote(path), ": it is not a regular file"), EINVAL);
}

// A file descriptor, or one of Windows' handles.
using File = intptr_t;
constexpr File kNoFile = -1;

// A whole regular file in read-only memory. The file may be replaced or removed meanwhile.
struct Mapping {
  std::span<std::byte> bytes;
  File file = kNoFile;  // only where the system needs it to stay open
};
Mapping map_file(const std::string& path);
void unmap_file(const Mapping& mapping);
// Takes whole pages of a mapping out of this process's resident set.
void evict_pages(std::span<std::byte> pages);

// Who may use a new file: those whom the umask or the folder allows, or its owner alone.
enum class Access { kUsual, kPrivate };

// A file that is being written to replace `target`, whose permissions it takes. Unless it is committed, it is removed.
class Draft {
 public:
  // Errors name `path`. `temporary` is a free name in the target's folder.
  Draft(std::string path, std::filesystem::path target, std::filesystem::path temporary, Access access);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  const std::string& path() const { return path_; }

  void write(size_t offset_bytes, std::span<const std::byte> bytes);
  // Asks for what was written to go to the disk, and does not wait.
  void start_flushing() const;
  // Waits until all is on the disk, and then gives it the target's name.
  void commit();

 private:
  std::string path_;
  std::filesystem::path target_;
  std::filesystem::path temporary_;
  File file_ = kNoFile;
  bool has_temporary_name_ = false;
};

// The path in an environment variable. Gives false if that is not set.
bool read_path_variable(const char* name, std::filesystem::path& path);
// Where this user's programs keep their caches, or an empty path.
std::filesystem::path cache_folder();
// Makes the folder if it is missing, and tells whether no other user may write there.
bool make_private_folder(const std::filesystem::path& folder);

// ---- Memory ----

// Gives pages of zeros that take memory only once they are touched, or null.
void* map_pages(size_t bytes);
void unmap_pages(void* pages, size_t bytes);
void prefer_huge_pages(void* pages, size_t bytes);

// ---- Processors and threads ----

// How many threads this process can keep busy with products.
int useful_threads();

// A core's hardware threads share its vector units and its way to memory, so from four cores up each gets one thread,
// as in llama.cpp.
inline int threads_for(int cores, int hardware_threads) { return cores >= 4 ? cores : hardware_threads; }

struct Routine {
  void (*run)(void* argument);
  void* argument;
};
// Starts a thread that takes none of the host's signals and is never joined, so `routine` must live for good. Gives
// false if the system refuses.
bool start_thread(Routine& routine);

int64_t process_id();
// Has `handler` called in the child of every fork. Gives false if the system has no fork, or no memory for this.
bool call_after_fork(void (*handler)());

// ---- Instructions. On x86 a program asks the processor what it has, and on Arm it must ask the system. ----

#if defined(__x86_64__)
// Asks for the use of AMX's registers in all the threads of this process.
bool permit_amx();
#elif defined(__aarch64__)
bool has_dot_products();
bool has_i8mm();
#endif

// ---- Drivers ----

// The files that OpenCL's loader may be in, with the usual one first.
std::span<const char* const> opencl_loaders();
// Opens the first of these libraries that is installed, or gives null. One that the process already has comes first,
// which `function` identifies: the caller's objects belong to it.
void* open_driver(std::span<const char* const> names, const char* function);
// Gives null if the driver lacks it.
void* find_function(void* driver, const char* name);

}  // namespace nyb::os
