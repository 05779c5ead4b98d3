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

/// A graph lowered to bound kernels on planned memory. It is immutable, and running it allocates nothing.
struct Program {
  Types inputs;
  Types outputs;
  /// For each output, the donated input whose memory it has to be.
  std::vector<std::optional<std::size_t>> donors;
  std::vector<Buffer> constants;
  std::vector<Step> steps;
  /// The arena starts with room for one step's operand pointers; see `pointer_table_bytes`.
  std::size_t arena_bytes = 0;

  /// Inputs and outputs are dense. Runs that overlap in time need arenas of their own.
  void run(std::span<const std::byte* const> input_data, std::span<std::byte* const> output_data,
           std::byte* arena, const RunContext& context, const StepObserver& observer = {}) const;

  /// For each output, how many steps have to be done before it is written.
  [[nodiscard]] std::vector<std::size_t> steps_until_outputs() const;
};

std::size_t pointer_table_bytes(const std::vector<Step>& steps);

/// One line per step, for people.
std::string to_string(const Program& program);

}  // namespace shoal::detail
