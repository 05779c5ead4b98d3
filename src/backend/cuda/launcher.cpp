#include "backend/cuda/launcher.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <set>

#include "backend/cuda/device.h"
#include "base/fail.h"
#include "base/log.h"
#include "base/numeric.h"
#include "base/profile.h"

namespace shoal::detail::cuda {
namespace {

/// A graph is no faster to start than this many kernels, unless one is a loop.
constexpr std::size_t kFewestRecorded = 3;
/// For each queue. A step that donates nothing moves between a few sets of addresses.
constexpr std::size_t kMostRemembered = 16;

/// The steps [begin, end).
struct StepRange {
  std::size_t begin, end;
  bool recordable;
  /// Whether an observer is told once they are done.
  bool is_observed = false;
};

/// A stretch also ends after each of the numbers of steps `observed`.
std::vector<StepRange> stretches_of(const Program& program, const std::set<std::size_t>& observed) {
  std::vector<StepRange> stretches;
  for (std::size_t index = 0; index < program.steps.size(); ++index) {
    const bool recordable = !program.steps[index].kernel->needs_host();
    if (stretches.empty() || stretches.back().recordable != recordable || stretches.back().is_observed)
      stretches.push_back({index, index, recordable});
    stretches.back().is_observed = observed.contains(++stretches.back().end);
  }
  for (StepRange& stretch : stretches) {
    const auto steps = std::span(program.steps).subspan(stretch.begin, stretch.end - stretch.begin);
    const auto is_loop = [](const Step& step) { return step.spec.op == "scan"; };
    if (steps.size() < kFewestRecorded && std::ranges::none_of(steps, is_loop)) stretch.recordable = false;
  }
  return stretches;
}

/// After how many steps each of the buckets of outputs is written, unless that is at the end.
std::set<std::size_t> ends_of_buckets(const Program& program) {
  const std::vector<std::size_t> until = program.steps_until_outputs();
  std::set<std::size_t> ends;
  for (const std::size_t first : output_buckets(program.outputs)) {
    if (first > 0) ends.insert(std::ranges::max(std::span(until).subspan(first)));
  }
  ends.erase(program.steps.size());
  return ends;
}

/// Where a run had its memory. A graph holds these addresses.
struct Visit {
  std::vector<const std::byte*> inputs;
  std::vector<std::byte*> outputs;
  std::byte* arena;
  bool is_observed;
  /// By stretch.
  std::vector<Queue::Recording> recordings;
  bool completed = false;

  [[nodiscard]] bool matches(const ProgramMemory& memory) const {
    return arena == memory.arena && std::ranges::equal(inputs, memory.inputs) &&
           std::ranges::equal(outputs, memory.outputs);
  }
};

class GraphLauncher final : public Launcher {
 public:
  explicit GraphLauncher(const Program& program)
      : stretches_(stretches_of(program, {})),
        observed_stretches_(stretches_of(program, ends_of_buckets(program))) {}

  void run(const Program& program, ProgramMemory memory, const RunContext& context,
           const StepObserver& observer) override {
    const RestoreContext restore;
    Queue& queue = queue_of(context);
    memory.constants = constants_on(*context.device, queue.card(), program);
    // A program inside another is recorded with it, or gets other addresses in every turn of a loop.
    const bool outermost = queue.depth++ == 0;
    try {
      if (outermost && !is_profiling()) {
        run_stretches(program, memory, context, observer, visit_of(queue, memory, observer.has_value()));
      } else {
        program.run_steps(0, program.steps.size(), memory, context);
      }
    } catch (...) {
      if (--queue.depth == 0) queue.abandon();
      throw;
    }
    if (--queue.depth == 0) context.device->finish(context.wait);
  }

 private:
  /// They go up in one piece, and the devices of a card share them.
  std::span<const Buffer> constants_on(DeviceImpl& device, const Card& card, const Program& program) {
    if (program.constants.empty()) return {};
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = constants_.find(&card); found != constants_.end()) return found->second;
    }
    std::vector<std::byte> packed;
    std::vector<std::size_t> offsets;
    for (std::size_t i = 0; i < program.constants.size(); ++i) {
      offsets.push_back(round_up(packed.size(), kAlignment));
      packed.resize(offsets.back() + program.constant_bytes[i]);
      std::copy_n(program.constants[i].get(), program.constant_bytes[i], packed.data() + offsets.back());
    }
    const Buffer block = device.allocate(packed.size());
    device.write(packed, block.get());
    std::vector<Buffer> views;
    for (const std::size_t offset : offsets) views.emplace_back(block, block.get() + offset);
    const std::lock_guard lock(mutex_);
    return constants_.try_emplace(&card, std::move(views)).first->second;
  }

  Visit& visit_of(const Queue& queue, const ProgramMemory& memory, bool is_observed) {
    std::unique_lock lock(mutex_);
    // Only the queue's own thread uses its list.
    std::list<Visit>& visits = visits_[&queue];
    lock.unlock();
    const auto found = std::ranges::find_if(visits, [&](const Visit& visit) {
      return visit.is_observed == is_observed && visit.matches(memory);
    });
    if (found != visits.end()) {
      visits.splice(visits.begin(), visits, found);
    } else {
      if (visits.size() == kMostRemembered) visits.pop_back();
      visits.push_front({{memory.inputs.begin(), memory.inputs.end()},
                         {memory.outputs.begin(), memory.outputs.end()},
                         memory.arena,
                         is_observed,
                         std::vector<Queue::Recording>(stretches(is_observed).size())});
    }
    return visits.front();
  }

  [[nodiscard]] const std::vector<StepRange>& stretches(bool is_observed) const {
    return is_observed ? observed_stretches_ : stretches_;
  }

  void run_stretches(const Program& program, const ProgramMemory& memory, const RunContext& context,
                     const StepObserver& observer, Visit& visit) {
    for (std::size_t index = 0; index < visit.recordings.size(); ++index) {
      const StepRange& stretch = stretches(visit.is_observed)[index];
      const auto run_steps = [&] { program.run_steps(stretch.begin, stretch.end, memory, context); };
      Queue& queue = queue_of(context);
      Queue::Recording& recording = visit.recordings[index];
      if (!recording && stretch.recordable && visit.completed && !refused_)
        recording = try_to_record(queue, run_steps);
      if (recording && context.wait.cancellation.cancelled())
        fail<Cancelled>("cancelled before {}.", program.steps[stretch.begin].spec.op);
      recording ? queue.play(recording) : run_steps();
      if (!stretch.is_observed || !observer) continue;
      queue.finish(context.wait);
      (*observer)(stretch.end);
    }
    visit.completed = true;
  }

  /// Null if CUDA refuses. Nothing has run then, and a fault in `work` itself shows when it does.
  Queue::Recording try_to_record(Queue& queue, FunctionRef<void()> work) {
    try {
      return queue.record(work);
    } catch (const Cancelled&) {
      throw;
    } catch (const Error& refusal) {
      if (!refused_.exchange(true))
        log_or_default({})(
            fmt::format("a program runs without a CUDA graph, which will be slower: {}", refusal.what()));
      return nullptr;
    }
  }

  std::vector<StepRange> stretches_, observed_stretches_;
  std::atomic<bool> refused_ = false;
  std::mutex mutex_;
  std::map<const Card*, std::vector<Buffer>> constants_;
  std::map<const Queue*, std::list<Visit>> visits_;
};

}  // namespace

std::shared_ptr<Launcher> make_launcher(const Program& program) {
  return std::make_shared<GraphLauncher>(program);
}

}  // namespace shoal::detail::cuda
