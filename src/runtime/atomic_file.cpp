#include "runtime/atomic_file.hpp"

#include <cerrno>
#include <random>

#include "core/error.hpp"

namespace nyb {
namespace {

namespace fs = std::filesystem;

// The file that `path` stands for, which need not exist yet.
fs::path target_of(const std::string& path) {
  if (path.empty()) fail_system(ENOENT, "cannot write", path);
  fs::path target = fs::absolute(os::path_of(path));
  std::error_code unreadable;  // opening the file will say why
  for (int links = 0; fs::is_symlink(target, unreadable); ++links) {
    if (links == 40) fail_system(ELOOP, "cannot write", path);
    target = target.parent_path() / fs::read_symlink(target);
  }
  const fs::file_status old = fs::status(target, unreadable);
  if (!target.has_filename() || fs::is_directory(old)) fail_system(EISDIR, "cannot write", path);
  if (fs::exists(old) && !fs::is_regular_file(old)) os::fail_irregular("cannot replace", path);
  return target;
}

os::Draft start_draft(const std::string& path, os::Access access) {
  const fs::path target = target_of(path);
  const std::string name = join("nybble-", os::process_id(), '-', std::random_device()(), ".partial");
  return {path, target, target.parent_path() / name, access};
}

}  // namespace

AtomicFile::AtomicFile(const std::string& path, os::Access access) : draft_(start_draft(path, access)) {}

void AtomicFile::write(std::span<const std::byte> bytes) {
  draft_.write(written_bytes_, bytes);
  written_bytes_ += bytes.size();
  // Writing to the disk starts early, so that the commit's wait for it, which nothing can interrupt, stays short.
  constexpr size_t kFlushBytes = 32 << 20;
  if (written_bytes_ - flushed_bytes_ < kFlushBytes) return;
  flushed_bytes_ = written_bytes_;
  draft_.start_flushing();
}

}  // namespace nyb
