#include "base/profile.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/task_clock.h"
#include "shoal/profile.h"

namespace shoal {
namespace detail {

namespace {

thread_local std::int64_t branches = 1;

}  // namespace

class Recording {
 public:
  /// Whether this call of `work` is to be cut into the finest tasks. The first is not, as its memory is cold.
  bool samples_span(const Work& work) {
    const std::lock_guard lock(mutex_);
    const std::int64_t call = total_of(work).begun++;
    return !work.uncounted && call % kCallsOfSample == 1 && call < kCallsOfSample * kMostSamples;
  }

  void add(const Work& work, std::string_view track, ProfileClock::time_point start,
           ProfileClock::time_point end, TaskTimes times, bool is_sample) {
    const std::lock_guard lock(mutex_);
    Total& total = total_of(work);
    ++total.calls;
    total.calls_in_chain += 1.0 / static_cast<double>(branches);
    if (is_sample) {
      total.samples.push_back(std::move(times));
    } else {
      ++total.timed_calls;
      total.seconds += seconds(end - start);
      total.work_time += times.work();
      total.span_time += times.span();
    }
    auto known = std::ranges::find(tracks_, track);
    if (known == tracks_.end()) known = tracks_.emplace(known, track);
    if (events_.size() < kMostEvents)
      events_.push_back(
          {&total.work, known - tracks_.begin(), seconds(start - began_), seconds(end - start)});
  }

  [[nodiscard]] std::string summary() const {
    const std::vector<Row> rows = totals_by_shape();
    double all = 0;
    for (const Row& row : rows) all += row.seconds;
    std::string text = fmt::format("{:>6} {:>10} {:>8} {:>10} {:>8} {:>6} {:>8}  op\n", "share", "total ms",
                                   "calls", "us a call", "GFLOP/s", "GB/s", "chain ms");
    for (const Row& row : rows) {
      const double each = row.seconds / static_cast<double>(row.calls);
      const auto rate = [&](double amount) {
        return amount > 0 ? fmt::format("{:.1f}", amount / each / 1e9) : "";
      };
      text +=
          fmt::format("{:>5.1f}% {:>10.2f} {:>8} {:>10.1f} {:>8} {:>6} {:>8.2f}  {}({})\n",
                      100 * row.seconds / all, 1e3 * row.seconds, row.calls, 1e6 * each, rate(row.work.flops),
                      rate(row.work.bytes), 1e3 * row.chain_seconds, row.work.name, row.work.operands);
    }
    return text + fmt::format("{:>6} {:>10.2f}  on all devices together\n", "", 1e3 * all) +
           parallelism_text(rows);
  }

  [[nodiscard]] std::string chrome_trace() const {
    const std::lock_guard lock(mutex_);
    const auto quoted = [](const std::string& text) {
      return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    };
    std::string text = R"({"traceEvents":[{"ph":"M","pid":1,"name":"process_name","args":{"name":"shoal"}})";
    for (std::size_t track = 0; track < tracks_.size(); ++track) {
      text += fmt::format(
          ",\n"
          R"({{"ph":"M","pid":1,"tid":{},"name":"thread_name","args":{{"name":{}}}}})",
          track + 1, quoted(tracks_[track]));
    }
    for (const Event& event : events_) {
      text += fmt::format(
          ",\n"
          R"({{"ph":"X","pid":1,"tid":{},"ts":{:.3f},"dur":{:.3f},"name":{},"args":{{"operands":{},"scope":{},"flops":{:.0f},"bytes":{:.0f}}}}})",
          event.track + 1, 1e6 * event.start, 1e6 * event.duration, quoted(event.work->name),
          quoted(event.work->operands), quoted(event.work->scope), event.work->flops, event.work->bytes);
    }
    return text + "]}\n";
  }

 private:
  static constexpr std::size_t kMostEvents = 200'000;

  static constexpr std::int64_t kCallsOfSample = 4;
  static constexpr std::int64_t kMostSamples = 7;

  struct Total {
    Work work;
    std::int64_t begun = 0, calls = 0;
    double calls_in_chain = 0;
    /// The calls that were cut as usual, and the sums of their times.
    std::int64_t timed_calls = 0;
    double seconds = 0;
    Seconds work_time{}, span_time{};
    /// The calls that were cut into the finest tasks.
    std::vector<TaskTimes> samples{};

    [[nodiscard]] Seconds span() const {
      return samples.empty() ? span_time / static_cast<double>(timed_calls) : typical_span(samples);
    }
  };

  /// The calls of one op on one shape.
  struct Row {
    Work work;
    std::int64_t calls = 0;
    double seconds = 0, work_seconds = 0, chain_seconds = 0;
  };

  Total& total_of(const Work& work) {
    return totals_.try_emplace({work.uncounted, work.name, work.operands, work.scope}, Total{work})
        .first->second;
  }

  static std::string parallelism_text(const std::vector<Row>& rows) {
    double work = 0;
    double chain = 0;
    for (const Row& row : rows) {
      work += row.work_seconds;
      chain += row.chain_seconds;
    }
    if (chain <= 0) return {};
    return fmt::format("Parallelism: {:.0f}, from {:.2f} ms of work and a longest chain of {:.2f} ms.\n",
                       work / chain, 1e3 * work, 1e3 * chain);
  }

  struct Event {
    const Work* work;
    std::ptrdiff_t track;
    double start, duration;
  };

  static double seconds(ProfileClock::duration duration) {
    return std::chrono::duration<double>(duration).count();
  }

  /// Scopes are added together, which the order of the map makes adjacent.
  [[nodiscard]] std::vector<Row> totals_by_shape() const {
    const std::lock_guard lock(mutex_);
    std::vector<Row> rows;
    for (const auto& [key, total] : totals_) {
      if (total.work.uncounted || total.timed_calls == 0) continue;
      if (rows.empty() || rows.back().work.name != total.work.name ||
          rows.back().work.operands != total.work.operands)
        rows.push_back({total.work});
      const double scale = static_cast<double>(total.calls) / static_cast<double>(total.timed_calls);
      rows.back().calls += total.calls;
      rows.back().seconds += scale * total.seconds;
      rows.back().work_seconds += scale * total.work_time.count();
      rows.back().chain_seconds += total.calls_in_chain * total.span().count();
    }
    std::ranges::sort(rows, std::greater(), &Row::seconds);
    return rows;
  }

  mutable std::mutex mutex_;
  ProfileClock::time_point began_ = ProfileClock::now();
  std::map<std::tuple<bool, std::string, std::string, std::string>, Total> totals_;
  std::vector<std::string> tracks_;
  std::vector<Event> events_;
};

namespace {

std::atomic<bool> profiling = false;
std::mutex current_mutex;
std::weak_ptr<Recording> current;

std::shared_ptr<Recording> current_recording() {
  const std::lock_guard lock(current_mutex);
  return current.lock();
}

}  // namespace

bool is_profiling() { return profiling.load(std::memory_order_relaxed); }

void record_work(const Work& work, std::string_view track, ProfileClock::time_point start) {
  const ProfileClock::time_point end = ProfileClock::now();
  if (const auto recording = current_recording())
    recording->add(work, track, start, end, {end - start}, false);
}

void profile_kernel(const Work& work, std::string_view track, FunctionRef<void()> run) {
  const std::shared_ptr<Recording> recording = current_recording();
  if (!recording) return run();
  const TaskClock clock(recording->samples_span(work));
  run();
  const ProfileClock::time_point end = ProfileClock::now();
  recording->add(work, track, clock.start(), end, clock.until(end), clock.is_finest());
}

ProfileBranch::ProfileBranch(std::int64_t count) : outer_(std::exchange(branches, branches * count)) {}

ProfileBranch::~ProfileBranch() { branches = outer_; }

}  // namespace detail

Profiler::Profiler() : recording_(std::make_shared<detail::Recording>()) {
  const std::lock_guard lock(detail::current_mutex);
  if (detail::profiling.exchange(true))
    detail::fail("Profiler: another one is alive. Let it end first, or share it.");
  detail::current = recording_;
}

Profiler::~Profiler() { stop(); }

void Profiler::stop() {
  if (!std::exchange(stopped_, true)) detail::profiling = false;
}

std::string Profiler::summary() const { return recording_->summary(); }
std::string Profiler::chrome_trace() const { return recording_->chrome_trace(); }

}  // namespace shoal
