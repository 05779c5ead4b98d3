#include "base/watch.h"

#include <chrono>
#include <memory>
#include <mutex>
#include <thread>

#include "base/spare_threads.h"

namespace shoal::detail {
namespace {

constexpr std::chrono::milliseconds kTick{10};
/// Staying awake between short calls saves each of them a wake-up.
constexpr int kIdleTicks = 100;

struct Watches {
  void tick_until_idle() {
    for (int idle = 0;;) {
      std::this_thread::sleep_for(kTick);
      const std::lock_guard lock(mutex);
      for (const auto& check : checks) check();
      idle = checks.empty() ? idle + 1 : 0;
      ticking = idle < kIdleTicks;
      if (!ticking) return;
    }
  }

  std::mutex mutex;
  std::list<std::function<void()>> checks;
  bool ticking = false;
};

Watches& watches() {
  // Never destroyed: its thread may outlive main.
  static Watches& instance = *std::make_unique<Watches>().release();
  return instance;
}

}  // namespace

Watch::Watch(std::function<void()> check) {
  Watches& all = watches();
  const std::lock_guard lock(all.mutex);
  if (!all.ticking) run_on_spare_thread([&all] { all.tick_until_idle(); });
  all.ticking = true;
  entry_ = all.checks.insert(all.checks.end(), std::move(check));
}

Watch::~Watch() {
  const std::lock_guard lock(watches().mutex);
  watches().checks.erase(entry_);
}

}  // namespace shoal::detail
