#include "runtime/cpu_limits.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>

namespace nyb {
namespace {

// Version 2 keeps "quota period" in one file, and version 1 in two. No limit reads as "max" or as -1.
std::optional<int> quota_of_group(const std::filesystem::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::clamp<int64_t>(quota / period, 1, INT32_MAX));
}

int cpus_in_affinity_mask() {
#if defined(__linux__)
  std::array<cpu_set_t, 8> mask{};  // room for 8192 processors, the most that Linux supports
  if (sched_getaffinity(0, sizeof(mask), mask.data()) == 0) return CPU_COUNT_S(sizeof(mask), mask.data());
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace

std::optional<int> cpu_quota(const std::filesystem::path& root) {
  std::optional<int> tightest;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group)) {
    const bool version_2 = controllers.empty();
    if (!version_2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const auto mount = root / (version_2 ? "sys/fs/cgroup" : "sys/fs/cgroup/cpu");
    // Every ancestor's limit applies. A container sees its own group at the mount point, whatever its path says.
    for (auto path = std::filesystem::path(group).relative_path();; path = path.parent_path()) {
      if (const auto quota = quota_of_group(mount / path)) tightest = std::min(*quota, tightest.value_or(*quota));
      if (path.empty()) break;
    }
  }
  return tightest;
}

int usable_cpus() { return std::min(cpus_in_affinity_mask(), cpu_quota("/").value_or(INT32_MAX)); }

}  // namespace nyb
