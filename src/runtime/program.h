#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "runtime/backend.h"

namespace shoal::detail {

/// A place in a running program's memory.
struct Address {
  enum class Space : std::uint8_t { arena, input, output, constant };

  Space space = Space::arena;
  /// Which input, output or constant.
  std::size_t index = 0;
  std::size_t offset = 0;
};

struct Step {
  KernelSpec spec;
  std::string scope;
  KernelPtr kernel;
  std::vector<Address> inputs{};
  std::vector<Address> outputs{};
  std::size_t scratch_offset = 0;
  double flops = 0;
  bool communicates = false;
};

/// What a kernel reads and writes. What is broadcast counts once.
double bytes_touched(const KernelSpec& spec);

/// Told after each step how many are done. It may throw to end the run.
using StepObserver = std::optional<FunctionRef<void(std::size_t done)>>;

/// The memory of one run.
struct ProgramMemory {
  std::span<const std::byte* const> inputs;
  std::span<std::byte* const> outputs;
  std::byte* arena;
  std::span<const Buffer> constants;
};

/// What a back end with memory of its own keeps for a program: the constants on each device, and recordings.
class Launcher {
 public:
  Launcher() = default;
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  virtual ~Launcher() = default;

  /// `memory` has the host's constants. Only a run inside another may return before its work is done. An
  /// `observer` is told of progress at least whenever one of the `output_buckets` is written.
  virtual void run(const Program& program, ProgramMemory memory, const RunContext& context,
                   const StepObserver& observer) = 0;
};

/// A graph lowered to bound kernels on planned memory. It is immutable, and running it allocates nothing.
struct Program {
  Types inputs;
  Types outputs;
  /// For each output, the donated input whose memory it has to be.
  std::vector<std::optional<std::size_t>> donors;
  std::vector<Buffer> constants;
  std::vector<Step> steps;
  std::size_t arena_bytes = 0;
  std::vector<std::size_t> constant_bytes{};
  std::shared_ptr<Launcher> launcher{};

  /// Inputs and outputs are dense. Runs that overlap in time need arenas of their own.
  void run(std::span<const std::byte* const> input_data, std::span<std::byte* const> output_data,
           std::byte* arena, const RunContext& context, const StepObserver& observer = {}) const;
  /// Runs the steps [begin, end), for `run` and for a launcher.
  void run_steps(std::size_t begin, std::size_t end, const ProgramMemory& memory, const RunContext& context,
                 const StepObserver& observer = {}) const;

  /// For each output, how many steps have to be done before it is written.
  [[nodiscard]] std::vector<std::size_t> steps_until_outputs() const;
};

/// Cuts outputs into a few runs of similar size, for a device on which each look at a program's progress
/// costs a wait. Gives the first output of each, from the last run to the first, as a backward pass writes
/// them.
std::vector<std::size_t> output_buckets(const Types& outputs);

/// One line per step, for people.
std::string to_string(const Program& program);

}  // namespace shoal::detail
