#include "runtime/cpu_limits.hpp"

#include "scratch_folder.hpp"

namespace {

using CpuQuota = ScratchFolder;

TEST_F(CpuQuota, IsAbsentWithoutALimit) {
  EXPECT_EQ(nyb::cpu_quota(folder), std::nullopt);
  write("proc/self/cgroup", "3:cpu,cpuacct:/\n0::/\n");
  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(nyb::cpu_quota(folder), std::nullopt);
}

TEST_F(CpuQuota, IsTheTightestOfAllAncestorsRoundedDown) {
  write("proc/self/cgroup", "0::/pod/app:1\n");
  write("sys/fs/cgroup/pod/app:1/cpu.max", "800000 100000\n");
  EXPECT_EQ(nyb::cpu_quota(folder), 8);
  write("sys/fs/cgroup/pod/cpu.max", "350000 100000\n");
  EXPECT_EQ(nyb::cpu_quota(folder), 3);
  write("sys/fs/cgroup/cpu.max", "10000 100000\n");
  EXPECT_EQ(nyb::cpu_quota(folder), 1);
}

TEST_F(CpuQuota, IsFoundInAVersion1ContainerThatSeesOnlyItsOwnGroup) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n");
  EXPECT_EQ(nyb::cpu_quota(folder), 2);
}

}  // namespace
