// Windows' parts of system.hpp that are about files.
#include <windows.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "runtime/system.hpp"

namespace nyb::os {
namespace {

namespace fs = std::filesystem;

// Others may rename or remove a file only if all who have it open have allowed that.
constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

struct Closer {
  void operator()(HANDLE handle) const { CloseHandle(handle); }
};
using Handle = std::unique_ptr<void, Closer>;

HANDLE handle_of(File file) { return reinterpret_cast<HANDLE>(file); }  // NOLINT(performance-no-int-to-ptr)

// Gives null if it fails.
Handle open(const fs::path& path, DWORD access, DWORD flags = 0, DWORD creation = OPEN_EXISTING,
            SECURITY_ATTRIBUTES* security = nullptr) {
  HANDLE handle = CreateFileW(path.c_str(), access, kShareAll, security, creation, flags, nullptr);
  return Handle(handle == handle_of(kNoFile) ? nullptr : handle);
}

// The C API gives its reasons as errno.
int errno_of(DWORD error) {
  switch (error) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_INVALID_DRIVE:
    case ERROR_BAD_NETPATH:
    case ERROR_BAD_NET_NAME: return ENOENT;
    case ERROR_ACCESS_DENIED: return EACCES;
    case ERROR_WRITE_PROTECT: return EROFS;
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL:
    case ERROR_DISK_QUOTA_EXCEEDED: return ENOSPC;
    case ERROR_FILE_TOO_LARGE: return EFBIG;
    case ERROR_NOT_ENOUGH_MEMORY:
    case ERROR_OUTOFMEMORY:
    case ERROR_COMMITMENT_LIMIT: return ENOMEM;
    case ERROR_INVALID_NAME: return EINVAL;
    case ERROR_FILENAME_EXCED_RANGE: return ENAMETOOLONG;
    default: return 0;
  }
}

[[noreturn]] void fail_with(DWORD error, std::string_view what, const std::string& path) {
  if (errno_of(error) != 0) fail_system(errno_of(error), what, path);
  if (error == ERROR_SHARING_VIOLATION) {
    throw Error(NYB_ERROR_IO, join(what, ' ', quote(path), ": a program has it open, and does not share it"), EACCES);
  }
  throw Error(NYB_ERROR_IO, join(what, ' ', quote(path), ": Windows' error ", error), EIO);
}

[[noreturn]] void fail_to_write(const std::string& path, DWORD error = GetLastError()) {
  fail_with(error, "cannot write", path);
}

// A file with this mark goes when its last handle is closed, even by a kill.
bool mark_for_removal(HANDLE file, bool marked) {
  FILE_DISPOSITION_INFO disposition{static_cast<BOOLEAN>(marked)};
  return SetFileInformationByHandle(file, FileDispositionInfo, &disposition, sizeof(disposition)) != 0;
}

// A name that an open file can be given. It takes its memory beforehand, so that nothing throws between two renames.
class NewName {
 public:
  explicit NewName(const fs::path& name) : request_(sizeof(FILE_RENAME_INFO) + name.native().size() * sizeof(wchar_t)) {
    const auto bytes = static_cast<DWORD>(name.native().size() * sizeof(wchar_t));
    std::memcpy(&request_[offsetof(FILE_RENAME_INFO, FileNameLength)], &bytes, sizeof(bytes));
    std::memcpy(&request_[offsetof(FILE_RENAME_INFO, FileName)], name.c_str(), bytes);
  }

  // Replaces a file of that name. POSIX's way, which NTFS has, also replaces one that is open.
  bool give_to(HANDLE file) {
    constexpr auto kRenameInfoEx = static_cast<FILE_INFO_BY_HANDLE_CLASS>(22);  // which older headers lack
    constexpr DWORD kReplace = 1;
    constexpr DWORD kPosix = 2;
    return request(file, kRenameInfoEx, kReplace | kPosix) || request(file, FileRenameInfo, kReplace);
  }

 private:
  bool request(HANDLE file, FILE_INFO_BY_HANDLE_CLASS kind, DWORD flags) {
    std::memcpy(request_.data(), &flags, sizeof(flags));
    return SetFileInformationByHandle(file, kind, request_.data(), static_cast<DWORD>(request_.size())) != 0;
  }

  std::vector<std::byte> request_;
};

// Gives `file` the target's name, and the error if that fails. Where an old file that is in use cannot be replaced, it
// can still be renamed. It then goes once its last reader lets go of it.
DWORD replace(HANDLE file, const fs::path& target, const fs::path& aside) {
  NewName target_name(target);
  NewName aside_name(aside);
  if (target_name.give_to(file)) return ERROR_SUCCESS;
  const DWORD refusal = GetLastError();
  const Handle old = open(target, DELETE);
  if (!old) return GetLastError() == ERROR_SHARING_VIOLATION ? ERROR_SHARING_VIOLATION : refusal;
  if (!aside_name.give_to(old.get())) return refusal;
  if (!target_name.give_to(file)) {
    target_name.give_to(old.get());
    return refusal;
  }
  open(aside, DELETE, FILE_FLAG_DELETE_ON_CLOSE);  // a mapped file refuses mark_for_removal, but not this
  return ERROR_SUCCESS;
}

// The list of who may use a file. It is empty if there is no such file, or its file system has no such lists.
std::vector<std::byte> permissions_of(const fs::path& path) {
  DWORD bytes = 0;
  GetFileSecurityW(path.c_str(), DACL_SECURITY_INFORMATION, nullptr, 0, &bytes);
  std::vector<std::byte> list(bytes);
  if (GetFileSecurityW(path.c_str(), DACL_SECURITY_INFORMATION, list.data(), bytes, &bytes) == 0) list.clear();
  return list;
}

}  // namespace

fs::path path_of(const std::string& path) {
  std::wstring wide(path.size() + 1, 0);
  const int units =
      MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path.c_str(), -1, wide.data(), static_cast<int>(wide.size()));
  if (units == 0) fail("the path ", quote(path), " is not UTF-8");
  wide.resize(units - 1);
  return wide;
}

// The file stays open with its mapping, whose pages could otherwise go bad when the file is removed.
Mapping map_file(const std::string& path) {
  const fs::path wide = path_of(path);
  Handle file = open(wide, GENERIC_READ);
  if (!file) {
    const DWORD error = GetLastError();
    if (std::error_code unknown; fs::is_directory(wide, unknown)) fail_system(EISDIR, "cannot open", path);
    fail_with(error, "cannot open", path);
  }
  if (GetFileType(file.get()) != FILE_TYPE_DISK) fail_irregular("cannot map", path);
  LARGE_INTEGER size{};
  if (GetFileSizeEx(file.get(), &size) == 0) fail_with(GetLastError(), "cannot open", path);
  if (size.QuadPart == 0) return {};
  const Handle section(CreateFileMappingW(file.get(), nullptr, PAGE_READONLY, size.HighPart, size.LowPart, nullptr));
  void* view = section ? MapViewOfFile(section.get(), FILE_MAP_READ, 0, 0, 0) : nullptr;
  if (view == nullptr) fail_with(GetLastError(), "cannot map", path);
  return {{static_cast<std::byte*>(view), static_cast<size_t>(size.QuadPart)}, reinterpret_cast<File>(file.release())};
}

void unmap_file(const Mapping& mapping) {
  if (mapping.bytes.empty()) return;
  UnmapViewOfFile(mapping.bytes.data());
  CloseHandle(handle_of(mapping.file));
}

// Unlocking pages that are not locked takes them out of the working set.
void evict_pages(std::span<std::byte> pages) { VirtualUnlock(pages.data(), pages.size()); }

// A new file takes its folder's permissions, so one in a private folder is private.
Draft::Draft(std::string path, fs::path target, fs::path temporary, Access /*access*/)
    : path_(std::move(path)), target_(std::move(target)), temporary_(std::move(temporary)) {
  // What would refuse the commit does so now, before the work of writing. A colon would name a stream within a file.
  if (target_.filename().native().find(L':') != std::wstring::npos) fail_to_write(path_, ERROR_INVALID_NAME);
  const DWORD attributes = GetFileAttributesW(target_.c_str());
  if (attributes != INVALID_FILE_ATTRIBUTES) {
    if ((attributes & FILE_ATTRIBUTE_READONLY) != 0) fail_to_write(path_, ERROR_ACCESS_DENIED);
    if (!open(target_, DELETE)) fail_to_write(path_);
  } else if (GetLastError() == ERROR_INVALID_NAME) {
    fail_to_write(path_);
  }
  std::vector<std::byte> permissions = permissions_of(target_);
  SECURITY_ATTRIBUTES security{sizeof(security), permissions.empty() ? nullptr : permissions.data(), FALSE};
  Handle file = open(temporary_, GENERIC_WRITE | DELETE, FILE_ATTRIBUTE_NORMAL, CREATE_NEW, &security);
  if (!file) fail_to_write(path_);
  has_temporary_name_ = !mark_for_removal(file.get(), true);  // here it says that the file does not go by itself
  file_ = reinterpret_cast<File>(file.release());
}

Draft::~Draft() {
  if (file_ != kNoFile) CloseHandle(handle_of(file_));
  if (has_temporary_name_) DeleteFileW(temporary_.c_str());
}

void Draft::write(size_t offset_bytes, std::span<const std::byte> bytes) {
  constexpr size_t kMostBytes = 16 << 20;  // a network's drive may refuse much more at once
  for (size_t done = 0; done < bytes.size();) {
    OVERLAPPED place{};
    place.Offset = static_cast<DWORD>(offset_bytes + done);
    place.OffsetHigh = static_cast<DWORD>((offset_bytes + done) >> 32);
    const auto count = static_cast<DWORD>(std::min(bytes.size() - done, kMostBytes));
    DWORD written = 0;
    if (WriteFile(handle_of(file_), &bytes[done], count, &written, &place) == 0) fail_to_write(path_);
    done += written;
  }
}

void Draft::start_flushing() const {}  // Windows does so by itself, every second

void Draft::commit() {
  HANDLE file = handle_of(file_);
  if (FlushFileBuffers(file) == 0 || (!has_temporary_name_ && !mark_for_removal(file, false))) fail_to_write(path_);
  has_temporary_name_ = true;
  const fs::path aside = fs::path(temporary_).replace_extension(".old");
  // A virus scanner or an indexer may have the old file open for a moment.
  DWORD error = replace(file, target_, aside);
  for (int attempt = 0; attempt < 20 && error == ERROR_SHARING_VIOLATION; ++attempt) {
    Sleep(100);
    error = replace(file, target_, aside);
  }
  if (error != ERROR_SUCCESS) fail_to_write(path_, error);
  has_temporary_name_ = false;
  CloseHandle(handle_of(std::exchange(file_, kNoFile)));
}

bool read_path_variable(const char* name, fs::path& path) {
  const wchar_t* value = _wgetenv(path_of(name).c_str());
  if (value != nullptr) path = value;
  return value != nullptr;
}

fs::path cache_folder() {
  fs::path folder;
  return read_path_variable("LOCALAPPDATA", folder) && folder.is_absolute() ? folder : fs::path();
}

// Windows keeps other users out of a user's own data. No other folder is taken to be private.
bool make_private_folder(const fs::path& folder) {
  const fs::path below = folder.lexically_normal().lexically_relative(cache_folder().lexically_normal());
  if (cache_folder().empty() || below.empty() || *below.begin() == "..") return false;
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  return fs::is_directory(folder, ignored);
}

}  // namespace nyb::os
