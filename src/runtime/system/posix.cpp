// The parts of system.hpp that Linux and macOS share.
#include "runtime/system/posix.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "core/error.hpp"

namespace nyb::os {
namespace {

namespace fs = std::filesystem;

struct Closer {
  int file;

  ~Closer() {
    if (file >= 0) close(file);
  }
};

[[noreturn]] void fail_to_write(const std::string& path) { fail_system(errno, "cannot write", path); }

}  // namespace

fs::path path_of(const std::string& path) { return path; }

Mapping map_file(const std::string& path) {
  const Closer opened{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};  // a pipe must not block the open
  struct stat status {};
  if (opened.file < 0 || fstat(opened.file, &status) != 0) fail_system(errno, "cannot open", path);
  if (S_ISDIR(status.st_mode)) fail_system(EISDIR, "cannot open", path);
  if (!S_ISREG(status.st_mode)) fail_irregular("cannot map", path);
  if (status.st_size == 0) return {};
  void* mapping = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, opened.file, 0);
  if (mapping == MAP_FAILED) fail_system(errno, "cannot map", path);
  return {{static_cast<std::byte*>(mapping), static_cast<size_t>(status.st_size)}};
}

void unmap_file(const Mapping& mapping) {
  if (!mapping.bytes.empty()) munmap(mapping.bytes.data(), mapping.bytes.size());
}

void evict_pages(std::span<std::byte> pages) { madvise(pages.data(), pages.size(), MADV_DONTNEED); }

Draft::Draft(std::string path, fs::path target, fs::path temporary, Access access)
    : path_(std::move(path)), target_(std::move(target)), temporary_(std::move(temporary)) {
  const mode_t mode = access == Access::kPrivate ? 0600 : 0666;
  int file = open_unnamed(target_.parent_path(), mode);
  has_temporary_name_ = file < 0;
  if (has_temporary_name_) file = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (file < 0) fail_to_write(path_);
  if (struct stat old{}; stat(target_.c_str(), &old) == 0) fchmod(file, old.st_mode & 0777);
  file_ = file;
}

Draft::~Draft() {
  if (file_ != kNoFile) close(static_cast<int>(file_));
  if (has_temporary_name_) unlink(temporary_.c_str());
}

void Draft::write(size_t offset_bytes, std::span<const std::byte> bytes) {
  constexpr size_t kMostBytes = 1 << 30;  // macOS refuses 2 GiB at once
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t written = pwrite(static_cast<int>(file_), &bytes[done], std::min(bytes.size() - done, kMostBytes),
                                   static_cast<off_t>(offset_bytes + done));
    if (written < 0 && errno != EINTR) fail_to_write(path_);
    if (written > 0) done += written;
  }
}

void Draft::commit() {
  const auto file = static_cast<int>(file_);
  if (!flush(file) || (!has_temporary_name_ && !give_name(file, temporary_))) fail_to_write(path_);
  has_temporary_name_ = true;
  file_ = kNoFile;
  if (close(file) != 0 || std::rename(temporary_.c_str(), target_.c_str()) != 0) fail_to_write(path_);
  has_temporary_name_ = false;
}

bool read_path_variable(const char* name, fs::path& path) {
  const char* value = std::getenv(name);
  if (value != nullptr) path = value;
  return value != nullptr;
}

fs::path cache_folder() {
  fs::path folder;
  if (read_path_variable("XDG_CACHE_HOME", folder) && folder.is_absolute()) return folder;
  return read_path_variable("HOME", folder) && folder.is_absolute() ? folder / ".cache" : fs::path();
}

bool make_private_folder(const fs::path& folder) {
  std::error_code ignored;  // stat finds out whether the folder exists
  fs::create_directories((folder / "").parent_path().parent_path(), ignored);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status {};
  return stat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

void* map_pages(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? nullptr : pages;
}

void unmap_pages(void* pages, size_t bytes) { munmap(pages, bytes); }

bool start_thread(Routine& routine) {
  // The new thread inherits this mask.
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const auto run = [](void* given) -> void* {
    const auto& own = *static_cast<Routine*>(given);
    own.run(own.argument);
    return nullptr;
  };
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, run, &routine) == 0;
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (!started) return false;
  unbind(thread);
  pthread_detach(thread);
  return true;
}

int64_t process_id() { return getpid(); }

bool call_after_fork(void (*handler)()) { return pthread_atfork(nullptr, nullptr, handler) == 0; }

void* open_driver(std::span<const char* const> names, const char* function) {
  void* driver = dlsym(RTLD_DEFAULT, function) != nullptr ? dlopen(nullptr, RTLD_NOW) : nullptr;
  for (const char* name : names) {
    if (driver == nullptr) driver = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  }
  return driver;
}

void* find_function(void* driver, const char* name) { return dlsym(driver, name); }

}  // namespace nyb::os
