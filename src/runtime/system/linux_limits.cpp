#include "runtime/system/linux_limits.hpp"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <set>
#include <string>

#include "runtime/system.hpp"

namespace nyb::os {
namespace {

// Version 2 of cgroups keeps "quota period" in one file, and version 1 in two. With no limit, the quota is "max" or -1.
std::optional<int> quota_of_cgroup(const std::filesystem::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::clamp<int64_t>(quota / period, 1, INT32_MAX));
}

// The hardware threads of a core all give the same list of siblings. A processor that gives none counts as a core.
int count_cores(std::span<const int> processors, const std::filesystem::path& root) {
  std::set<std::string> cores;
  for (const int processor : processors) {
    std::string siblings = "cpu" + std::to_string(processor);
    std::ifstream(root / "sys/devices/system/cpu" / siblings / "topology/thread_siblings_list") >> siblings;
    cores.insert(siblings);
  }
  return static_cast<int>(cores.size());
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
      if (const auto quota = quota_of_cgroup(mount / path)) tightest = std::min(*quota, tightest.value_or(*quota));
      if (path.empty()) break;
    }
  }
  return tightest;
}

int threads_within_limits(std::span<const int> processors, const std::filesystem::path& root) {
  const int threads = threads_for(count_cores(processors, root), static_cast<int>(processors.size()));
  return std::clamp(threads, 1, cpu_quota(root).value_or(INT32_MAX));
}

}  // namespace nyb::os
