#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "ops/op.h"
#include "runtime/program.h"
#include "shoal/detail/flat.h"

namespace shoal::detail {

/// The memory of one run of a program on one device.
class Invocation {
 public:
  /// Inputs that are out of the reach of `device` are copied to it. An output takes over its donor only if
  /// nothing else shares that memory. Programs that take turns can ask for one `least_arena_bytes`, so that
  /// the device's cache keeps one block for all. If memory runs out, `inputs` keep their values.
  Invocation(const Program& program, std::vector<Stored>&& inputs, DeviceImpl& device,
             std::size_t least_arena_bytes = 0);

  void run(RunContext context, const StepObserver& observer = {}) const;

  /// Where the device reads them.
  [[nodiscard]] std::span<const Stored> inputs() const { return std::span(values_).first(input_count()); }
  [[nodiscard]] const Stored& output(std::size_t index) const { return values_[input_count() + index]; }
  /// The same without a copy, once the run is over.
  Stored take_output(std::size_t index) { return std::move(values_[input_count() + index]); }
  [[nodiscard]] Arrays results() const;

 private:
  [[nodiscard]] std::size_t input_count() const { return values_.size() - program_->outputs.size(); }

  const Program* program_;
  DeviceImpl* device_;
  /// The inputs, then the outputs.
  std::vector<Stored> values_;
  /// Their addresses.
  std::vector<std::byte*> pointers_;
  Buffer arena_;
};

std::vector<Stored> all_resident(const Arrays& arrays);

/// Runs `program` on whole arrays. The flagged ones are donated; `donated` may be empty.
Arrays run_program(const Program& program, const Arrays& inputs, const Mask& donated, DeviceImpl& device,
                   const RunContext& context);

/// The leaves of the listed arguments.
Mask donated_leaves(std::string_view caller, const FlatArguments& arguments, const std::vector<int>& argnums);
void donate_all(const Arrays& leaves, const Mask& donated);

}  // namespace shoal::detail
