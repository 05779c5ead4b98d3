#include "transform/invocation.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

namespace shoal::detail {
namespace {

bool is_sole_owner(const Buffer& buffer) {
  if (buffer.use_count() != 1 || std::get_deleter<Borrowed>(buffer) != nullptr) return false;
  // Changing the reference count synchronises with the threads that dropped theirs. Reading it does not.
  const Buffer copy = buffer;  // NOLINT(performance-unnecessary-copy-initialization)
  return true;
}

}  // namespace

Invocation::Invocation(const Program& program, std::vector<Stored>&& inputs, DeviceImpl& device,
                       std::size_t least_arena_bytes)
    : program_(&program),
      device_(&device),
      arena_(device.allocate(std::max(program.arena_bytes, least_arena_bytes))) {
  pointers_.reserve(inputs.size() + program.outputs.size());
  inputs.reserve(pointers_.capacity());
  for (Stored& input : inputs) {
    if (!device.can_use(*input.device, input.data.get()))
      input = within_reach(device, input, program.inputs[pointers_.size()].bytes());
    pointers_.push_back(input.data.get());
  }
  for (std::size_t output = 0; output < program.outputs.size(); ++output) {
    const auto donor = program.donors[output];
    const bool takes_over = donor && inputs[*donor].device == &device && is_sole_owner(inputs[*donor].data);
    inputs.push_back(takes_over ? inputs[*donor]
                                : Stored{device.allocate(program.outputs[output].bytes()), &device});
    pointers_.push_back(inputs.back().data.get());
  }
  values_ = std::move(inputs);
}

void Invocation::run(RunContext context, const StepObserver& observer) const {
  context.device = device_;
  const std::span<const std::byte* const> reads(pointers_.data(), input_count());
  program_->run(reads, std::span(pointers_).subspan(reads.size()), arena_.get(), context, observer);
}

Arrays Invocation::results() const {
  Arrays arrays;
  arrays.reserve(program_->outputs.size());
  for (const Type& type : program_->outputs) arrays.push_back(make_array(type, output(arrays.size())));
  return arrays;
}

std::vector<Stored> all_resident(const Arrays& arrays) {
  std::vector<Stored> stored;
  stored.reserve(arrays.size());
  for (const Array& x : arrays) stored.push_back(resident(x));
  return stored;
}

Arrays run_program(const Program& program, const Arrays& inputs, const Mask& donated, DeviceImpl& device,
                   const RunContext& context) {
  std::vector<Stored> stored = all_resident(inputs);
  donate_all(inputs, donated);
  const Invocation invocation(program, std::move(stored), device);
  invocation.run(context);
  return invocation.results();
}

Mask donated_leaves(std::string_view caller, const FlatArguments& arguments,
                    const std::vector<int>& argnums) {
  for (const int argnum : argnums) {
    if (argnum < 0 || argnum >= std::ssize(arguments.counts)) {
      fail("{}: donate_argnums lists argument {}, but there are {} arguments. Count them from 0.", caller,
           argnum, arguments.counts.size());
    }
  }
  Mask donated;
  for (int argument = 0; argument < std::ssize(arguments.counts); ++argument) {
    donated.resize(donated.size() + arguments.counts[argument], std::ranges::count(argnums, argument) > 0);
  }
  return donated;
}

void donate_all(const Arrays& leaves, const Mask& donated) {
  for (std::size_t i = 0; i < donated.size(); ++i) {
    if (donated[i]) donate(leaves[i]);
  }
}

}  // namespace shoal::detail
