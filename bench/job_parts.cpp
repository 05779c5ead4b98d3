// Times what bench/cluster.py cannot see from outside: one sum between processes, and a checkpoint's pause.

#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "shoal/shoal.h"
#include "shoal/tasks.h"

using namespace shoal;

namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return Seconds(Clock::now() - start).count(); }

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

template <class Work>
double median_seconds(int rounds, const Work& work) {
  std::vector<double> times;
  for (int round = 0; round < rounds; ++round) {
    const Clock::time_point start = Clock::now();
    work();
    times.push_back(seconds_since(start));
  }
  return median_of(times);
}

void time_sum(std::int64_t megabytes) {
  distributed::initialize();
  const Array gradient = random::normal(random::key(process_index()), {megabytes * 250'000});
  const double seconds = median_seconds(3, [&] {
    static_cast<void>(distributed::all_sum(gradient));
    distributed::barrier();
  });
  if (process_index() == 0) fmt::print("{}\n", seconds);
}

/// Steps of one short example on one core, so that their noise is small and the other core is the writer's.
/// The pause is what the step of a checkpoint and the next take beyond two others.
void time_checkpoint(const std::filesystem::path& folder) {
  constexpr std::int64_t kEvery = 40;
  std::vector<double> steps;
  Clock::time_point last = Clock::now();
  const auto note_step = [&](const tasks::Progress& progress) {
    steps.resize(progress.step + 1);
    steps.back() = seconds_since(std::exchange(last, Clock::now()));
  };
  tasks::train({.settings = {{"model", "gpt-small"},
                             {"data", (folder / "text.txt").string()},
                             {"batch", 1},
                             {"context", 16},
                             {"steps", 10 * kEvery},
                             {"eval_every", 0},
                             {"patience", 0},
                             {"checkpoint_every", kEvery}},
                .out = folder / "run",
                .hardware = {.devices = {"1"}, .threads = 1}},
               {.on_progress = note_step});
  std::vector<double> pauses;
  for (std::size_t step = kEvery; step + 1 < steps.size(); step += kEvery)
    pauses.push_back(steps[step] + steps[step + 1] - steps[step - 1] - steps[step - 2]);

  std::uintmax_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder / "run/checkpoints"))
    bytes = std::max(bytes, file.file_size());
  const std::vector<char> state(bytes, 1);
  std::vector<char> copy(bytes, 2);
  const double copying = median_seconds(9, [&] { std::memcpy(copy.data(), state.data(), bytes); });
  if (copy == state) fmt::print("{} {}\n", 1e3 * median_of(pauses), 1e3 * copying);
}

}  // namespace

int main(int count, char** words) {
  if (count != 3) {
    fmt::print(stderr, "usage: job_parts sum MEGABYTES | checkpoint FOLDER\n");
    return 2;
  }
  std::string(words[1]) == "sum" ? time_sum(std::stoi(words[2])) : time_checkpoint(words[2]);
}
