#include "runtime/atomic_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <random>

#include "core/error.hpp"

namespace nyb {
namespace {

// A file that has no name is given one by linking to its entry in this folder.
constexpr const char* kOpenFiles = "/proc/self/fd/";

}  // namespace

AtomicFile::AtomicFile(std::string path, unsigned mode) : path_(std::move(path)) {
  if (path_.empty()) fail_to_write(ENOENT);
  target_ = std::filesystem::absolute(path_);
  std::error_code unreadable;  // opening the file will say why
  for (int links = 0; std::filesystem::is_symlink(target_, unreadable); ++links) {
    if (links == 40) fail_to_write(ELOOP);
    target_ = target_.parent_path() / std::filesystem::read_symlink(target_);
  }
  struct stat old {};
  const bool exists = stat(target_.c_str(), &old) == 0;
  if (!target_.has_filename() || (exists && S_ISDIR(old.st_mode))) fail_to_write(EISDIR);
  if (exists && !S_ISREG(old.st_mode)) {
    throw Error(NYB_ERROR_IO, join("cannot replace ", quote(path_), ": it is not a regular file"), EINVAL);
  }

  temporary_ = target_.parent_path() / join("nybble-", getpid(), '-', std::random_device()(), ".partial");
  if (access(kOpenFiles, X_OK) == 0)
    file_.reset(open(target_.parent_path().c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode));
  has_temporary_name_ = file_.get() < 0;
  if (has_temporary_name_) file_.reset(open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (file_.get() < 0) fail_to_write(errno);
  if (exists) fchmod(file_.get(), old.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  if (has_temporary_name_) unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  unflushed_bytes_ += bytes.size();
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to_write(errno);
    if (written > 0) bytes = bytes.subspan(written);
  }
  // Writing to the disk starts early, so that the commit's wait for it, which nothing can interrupt, stays short.
  constexpr size_t kFlushBytes = 32 << 20;
  if (unflushed_bytes_ < kFlushBytes) return;
  unflushed_bytes_ = 0;
  sync_file_range(file_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
}

void AtomicFile::write_at(size_t offset_bytes, std::span<const std::byte> bytes) {
  if (lseek(file_.get(), static_cast<off_t>(offset_bytes), SEEK_SET) < 0) fail_to_write(errno);
  write(bytes);
  if (lseek(file_.get(), 0, SEEK_END) < 0) fail_to_write(errno);
}

void AtomicFile::commit() {
  if (fsync(file_.get()) != 0) fail_to_write(errno);
  if (!has_temporary_name_) {
    const std::string unnamed = join(kOpenFiles, file_.get());
    if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) fail_to_write(errno);
    has_temporary_name_ = true;
  }
  if (!file_.reset() || std::rename(temporary_.c_str(), target_.c_str()) != 0) fail_to_write(errno);
  has_temporary_name_ = false;
}

void AtomicFile::fail_to_write(int code) const { fail_system(code, "cannot write", path_); }

}  // namespace nyb
