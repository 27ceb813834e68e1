#include "runtime/atomic_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <random>

#include "core/error.hpp"

namespace nyb {

AtomicFile::AtomicFile(std::string path) : path_(std::move(path)) {
  if (path_.empty()) fail_to_write(ENOENT);
  std::error_code error;
  target_ = std::filesystem::weakly_canonical(std::filesystem::absolute(path_), error);
  if (error) fail_to_write(error.value());
  struct stat old {};
  const bool exists = stat(target_.c_str(), &old) == 0;
  if (!target_.has_filename() || (exists && S_ISDIR(old.st_mode))) fail_to_write(EISDIR);
  if (exists && !S_ISREG(old.st_mode))
    fail<NYB_ERROR_IO>("cannot replace ", quote(path_), ": it is not a regular file");

  temporary_ = target_.parent_path() / join("nybble-", getpid(), '-', std::random_device()(), ".partial");
  file_.reset(open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file_.get() < 0) fail_to_write(errno);
  if (exists) fchmod(file_.get(), old.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to_write(errno);
    if (written > 0) bytes = bytes.subspan(written);
  }
}

void AtomicFile::commit() {
  if (fsync(file_.get()) != 0 || !file_.reset() || std::rename(temporary_.c_str(), target_.c_str()) != 0) {
    fail_to_write(errno);
  }
  temporary_.clear();
}

void AtomicFile::fail_to_write(int code) const { fail_system(code, "cannot write", path_); }

}  // namespace nyb
