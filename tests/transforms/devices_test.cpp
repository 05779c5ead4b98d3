// Devices are set up once in a process, so most of these tests start one of their own.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include <sched.h>
#include <unistd.h>

#include "base/cores.h"
#include "transforms/helpers.h"

namespace shoal::test {
namespace {

/// Runs `check` in a new process, in which SHOAL_CPU_DEVICES is `count`.
void expect_in_new_process(const char* count, const std::function<bool()>& check) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(
      {
        ::setenv("SHOAL_CPU_DEVICES", count, /*replace=*/1);
        ::unsetenv("SHOAL_CPU_THREADS");
        std::_Exit(check() ? 0 : 1);
      },
      ::testing::ExitedWithCode(0), "");
}

TEST(Devices, AreFoundByName) {
  ASSERT_EQ(device_count(), 8) << "this suite needs SHOAL_CPU_DEVICES=8";
  EXPECT_EQ(local_device_count(), 8);
  for (const char* name : {"cpu:3", "/cpu:3", "/device:CPU:3"}) EXPECT_EQ(find_device(name), devices()[3]);
  EXPECT_TRUE(throws([] { find_device("cpu:8"); }, {"cpu:8", "cpu:7", "SHOAL_CPU_DEVICES"}));
  EXPECT_TRUE(throws([] { configure_cpu({.devices = 2}); }, {"configure_cpu", "already"}));
}

TEST(Devices, FollowTheAffinityMaskByDefault) {
  expect_in_new_process("", [] {
    cpu_set_t one_core{};
    CPU_SET(::sched_getcpu(), &one_core);
    return ::sched_setaffinity(0, sizeof one_core, &one_core) == 0 && device_count() == 1 &&
           devices()[0].threads() == 1;
  });
}

TEST(Devices, TheProgramsChoiceBeatsTheEnvironments) {
  expect_in_new_process("5", [] {
    configure_cpu({.devices = 3, .threads = 2});
    const Unary total = [](const Array& x) { return psum(sum(square(x)), "i"); };
    return device_count() == 3 && devices()[2].threads() == 2 &&
           same_bits(pmap(total, {"i"})(ones({3, 200000})), full({3}, 600000));
  });
}

TEST(Devices, CanFarOutnumberTheCores) {
  expect_in_new_process("64", []() -> bool {
    const Unary total = [](const Array& x) { return psum(x, {"i", "j"}); };
    return same_bits(pmap(Unary(pmap(total, {"j"})), {"i"})(counting({8, 8})), full({8, 8}, 2016));
  });
}

// More than 8 ranks meet in a tree, which gains a level beyond 64.
TEST(Devices, ManySumInTheOrderOfVmap) {
  expect_in_new_process("73", [] {
    return std::ranges::all_of(std::array{9, 16, 65, 73}, [](int ranks) -> bool {
      const Unary twice = [](const Array& x) { return kTotal(x * kTotal(x)); };
      const Array x = noise({ranks, 1100});
      return same_bits(pmap(twice, {"i"})(x), vmap(twice, {"i"})(x));
    });
  });
}

TEST(Devices, OneAmongManyThatStraysIsNamed) {
  expect_in_new_process("73", [] {
    const auto with_stray = [](int rank, const Unary& other) {
      const Unary step = [&](const Array& x) { return cond(axis_index("i") == rank, other, kTotal, x); };
      pmap(step, {"i"})(ones({73, 3}));
    };
    const Unary largest = [](const Array& x) { return pmax(x, "i"); };
    // Rank 10 is inside a node of the tree, 8 leads a node, 64 leads one on two levels, and 72 is alone in
    // one.
    return std::ranges::all_of(std::array{10, 8, 64, 72}, [&](int rank) {
      const std::string name = "rank " + std::to_string(rank);
      return throws<Error>([&] { with_stray(rank, largest); }, {"rank 0", name}) &&
             throws<Error>([&] { with_stray(rank, Unary(square)); }, {name + " finished"});
    });
  });
}

TEST(Devices, OneInAMeshThatThrowsReleasesTheOthers) {
  expect_in_new_process("27", [] {
    const Unary checked = probe([](auto values) {
      if (values[0] < 0) throw Error("negative");
    });
    const Unary total = [&](const Array& x) { return psum(kTotal(checked(x)), "j"); };
    const auto on_mesh = pmap(Unary(pmap(total, {"j"})), {"i"});
    return std::ranges::all_of(std::array{Shape{2, 2}, Shape{3, 4}, Shape{3, 9}}, [&](const Shape& mesh) {
      const std::int64_t ranks = element_count(mesh);
      const Array one_negative = reshape(1 - 2 * one_hot(ranks - 2, ranks), mesh);
      return throws<Error>([&] { on_mesh(one_negative); }, {"negative"}) &&
             same_bits(on_mesh(ones(mesh)), full(mesh, ranks));
    });
  });
}

TEST(Devices, ACountThatIsNoNumberIsNamed) {
  expect_in_new_process("8x", []() -> bool { return throws(device_count, {"SHOAL_CPU_DEVICES", "\"8x\""}); });
}

TEST(Devices, TheTightestCgroupQuotaCounts) {
  const std::filesystem::path root = ::testing::TempDir() + "shoal-cgroup-" + std::to_string(::getpid());
  const auto write = [&](const std::filesystem::path& file, const char* text) {
    std::filesystem::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text << '\n';
  };
  const auto limit_for = [&](const char* membership) {
    write("membership", membership);
    return detail::cgroup_core_limit(root / "membership", root);
  };
  write("free/cpu.max", "max 100000");
  write("pod/cpu.max", "250000 100000");
  write("pod/job/cpu.max", "800000 100000");
  write("cpu,cpuacct/old/cpu.cfs_quota_us", "50000");
  write("cpu,cpuacct/old/cpu.cfs_period_us", "100000");
  EXPECT_EQ(limit_for("0::/free"), std::nullopt);
  EXPECT_EQ(limit_for("0::/pod/job"), 3);
  EXPECT_EQ(limit_for("5:memory:/pod\n3:cpu,cpuacct:/old"), 1);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace shoal::test
