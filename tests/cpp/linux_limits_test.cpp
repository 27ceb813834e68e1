#include "runtime/system/linux_limits.hpp"

#include "scratch_folder.hpp"

namespace {

using CpuQuota = ScratchFolder;

TEST_F(CpuQuota, IsAbsentWithoutALimit) {
  EXPECT_EQ(nyb::os::cpu_quota(folder), std::nullopt);
  write("proc/self/cgroup", "3:cpu,cpuacct:/\n0::/\n");
  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(nyb::os::cpu_quota(folder), std::nullopt);
}

TEST_F(CpuQuota, IsTheTightestOfAllAncestorsRoundedDown) {
  write("proc/self/cgroup", "0::/pod/app:1\n");
  write("sys/fs/cgroup/pod/app:1/cpu.max", "800000 100000\n");
  EXPECT_EQ(nyb::os::cpu_quota(folder), 8);
  write("sys/fs/cgroup/pod/cpu.max", "350000 100000\n");
  EXPECT_EQ(nyb::os::cpu_quota(folder), 3);
  write("sys/fs/cgroup/cpu.max", "10000 100000\n");
  EXPECT_EQ(nyb::os::cpu_quota(folder), 1);
}

TEST_F(CpuQuota, IsFoundInAVersion1ContainerThatSeesOnlyItsOwnGroup) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n");
  EXPECT_EQ(nyb::os::cpu_quota(folder), 2);
}

class UsefulThreads : public ScratchFolder {
 protected:
  // Eight cores, whose second hardware threads are processors 8 to 15.
  void write_topology() {
    for (int processor = 0; processor < 16; ++processor) {
      write("sys/devices/system/cpu/cpu" + std::to_string(processor) + "/topology/thread_siblings_list",
            std::to_string(processor % 8) + "," + std::to_string(processor % 8 + 8) + "\n");
    }
  }

  int threads_on(const std::vector<int>& processors) const {
    return nyb::os::threads_within_limits(processors, folder);
  }
};

TEST_F(UsefulThreads, LeaveOutSecondHardwareThreadsFromFourCoresUp) {
  write_topology();
  EXPECT_EQ(threads_on({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}), 8);
  EXPECT_EQ(threads_on({0, 1, 2, 3, 8, 9, 10, 11}), 4);
  EXPECT_EQ(threads_on({0, 1, 2, 3, 4, 8}), 5);
  EXPECT_EQ(threads_on({0, 1, 2, 8, 9, 10}), 6);
  EXPECT_EQ(threads_on({3, 11}), 2);
}

TEST_F(UsefulThreads, StayWithinTheQuota) {
  write_topology();
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/cpu.max", "300000 100000\n");
  EXPECT_EQ(threads_on({0, 1, 2, 3, 8, 9, 10, 11}), 3);
}

TEST_F(UsefulThreads, CountEveryProcessorWhereTheTopologyIsHidden) {
  EXPECT_EQ(threads_on({0, 1, 2, 3, 8, 9, 10, 11}), 8);
  EXPECT_EQ(threads_on({}), 1);
}

}  // namespace
