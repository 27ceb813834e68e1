// How many processors this process may use under Linux, and which.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

namespace nyb::os {

// Lists the processors that the pool's threads may run on, in order. The list is empty if the system does not tell.
std::vector<int> allowed_processors();

// The whole processors (at least one) that the tightest cgroup quota over this process grants, if there is one.
// `root` is where /proc and /sys are found.
std::optional<int> cpu_quota(const std::filesystem::path& root);

// How many threads to run on these processors, within the quota.
int threads_within_limits(std::span<const int> processors, const std::filesystem::path& root);

}  // namespace nyb::os
