// Windows' parts of system.hpp, but for files, which are in windows_files.cpp.
#include <process.h>
#include <windows.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "runtime/system.hpp"

namespace nyb::os {
namespace {

// The processors that `start /affinity` or a job has left to this process, in each group of 64. Such a limit confines
// a process to one group. Without one, Windows 11 spreads its threads over all the groups.
class Allowed {
 public:
  Allowed() {
    DWORD_PTR of_system = 0;
    USHORT groups = 1;
    is_limited_ =
        GetProcessAffinityMask(GetCurrentProcess(), &mask_, &of_system) != 0 && mask_ != 0 && mask_ != of_system;
    GetProcessGroupAffinity(GetCurrentProcess(), &groups, &group_);
  }

  int count_among(const GROUP_AFFINITY& processors) const {
    if (!is_limited_) return std::popcount(processors.Mask);
    return processors.Group == group_ ? std::popcount(processors.Mask & mask_) : 0;
  }

 private:
  DWORD_PTR mask_ = 0;
  USHORT group_ = 0;
  bool is_limited_;
};

// A container caps a job's processor time, in hundredths of a per cent of the whole machine's.
int quota_of_job() {
  constexpr DWORD kCapped = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
  JOBOBJECT_CPU_RATE_CONTROL_INFORMATION rate{};
  QueryInformationJobObject(nullptr, JobObjectCpuRateControlInformation, &rate, sizeof(rate), nullptr);
  if ((rate.ControlFlags & kCapped) != kCapped) return INT32_MAX;
  return std::max(static_cast<int>(rate.CpuRate * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) / 10000), 1);
}

unsigned run_routine(void* routine) {
  const auto& own = *static_cast<Routine*>(routine);
  own.run(own.argument);
  return 0;
}

}  // namespace

void* map_pages(size_t bytes) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
void unmap_pages(void* pages, size_t /*bytes*/) { VirtualFree(pages, 0, MEM_RELEASE); }
// Windows' large pages need a privilege that users lack.
void prefer_huge_pages(void* /*pages*/, size_t /*bytes*/) {}

int useful_threads() {
  using Record = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, nullptr, &bytes);
  std::vector<std::byte> records(bytes + sizeof(Record));
  const auto record_at = [&](DWORD offset) { return reinterpret_cast<Record*>(&records[offset]); };
  if (GetLogicalProcessorInformationEx(RelationProcessorCore, record_at(0), &bytes) == 0) bytes = 0;

  const Allowed allowed;
  int cores = 0;
  int hardware_threads = 0;
  for (DWORD offset = 0; offset < bytes; offset += record_at(offset)->Size) {
    const int count = allowed.count_among(record_at(offset)->Processor.GroupMask[0]);
    cores += count > 0 ? 1 : 0;
    hardware_threads += count;
  }
  return std::clamp(threads_for(cores, hardware_threads), 1, quota_of_job());
}

bool start_thread(Routine& routine) {
  // The thread runs until the process ends, so the DLL that holds its code must stay.
  static constexpr wchar_t kInThisModule = 0;
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, &kInThisModule, &module);
  const uintptr_t thread = _beginthreadex(nullptr, 0, run_routine, &routine, 0, nullptr);
  if (thread != 0) CloseHandle(reinterpret_cast<HANDLE>(thread));  // NOLINT(performance-no-int-to-ptr)
  return thread != 0;
}

int64_t process_id() { return GetCurrentProcessId(); }
bool call_after_fork(void (* /*handler*/)()) { return false; }

#if defined(__x86_64__)
// A Windows that knows AMX makes room for its registers when a thread first uses them.
bool permit_amx() {
  constexpr DWORD64 kTileConfigurationAndData = 3 << 17;
  return (GetEnabledXStateFeatures() & kTileConfigurationAndData) == kTileConfigurationAndData;
}
#elif defined(__aarch64__)
#error "nybble does not yet find out which instructions an Arm processor has under Windows"
#endif

std::span<const char* const> opencl_loaders() {
  static constexpr std::array kNames{"OpenCL.dll"};
  return kNames;
}

// Windows itself prefers a loaded library of the same name. This search leaves out the current folder and the PATH.
void* open_driver(std::span<const char* const> names, const char* /*function*/) {
  HMODULE driver = nullptr;
  for (const char* name : names) {
    if (driver == nullptr) driver = LoadLibraryExA(name, nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  }
  return driver;
}

void* find_function(void* driver, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(driver), name));
}

}  // namespace nyb::os
