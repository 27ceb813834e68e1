#pragma once

#include <filesystem>
#include <optional>

namespace nyb {

// The whole processors (at least one) that the tightest cgroup quota over this process grants, if there is one.
// `root` is where /proc and /sys are found.
std::optional<int> cpu_quota(const std::filesystem::path& root);

// The processors that this process may keep busy, by its affinity mask and its quota.
int usable_cpus();

}  // namespace nyb
