#pragma once

#include <filesystem>
#include <optional>
#include <span>

namespace nyb {

// The whole processors (at least one) that the tightest cgroup quota over this process grants, if there is one.
// `root` is where /proc and /sys are found.
std::optional<int> cpu_quota(const std::filesystem::path& root);

// How many threads to run on these processors, within the quota. A core's hardware threads share its vector units and
// its way to memory, so from four cores up each gets one thread, as in llama.cpp.
int useful_threads(std::span<const int> processors, const std::filesystem::path& root);

}  // namespace nyb
