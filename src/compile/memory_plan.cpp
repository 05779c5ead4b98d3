#include "compile/memory_plan.h"

#include <algorithm>
#include <optional>

#include "compile/arena.h"

namespace shoal::detail {
namespace {

/// An output whose memory holds temporaries until it is written. The gradients of a model's first layers come
/// last, so they can hold the activations of its later ones.
struct Lender {
  std::size_t output;
  std::size_t written_at;
  std::size_t bytes;
  Arena arena{};
};

/// Smaller blocks are not worth the search.
constexpr std::size_t kSmallestLoan = std::size_t{64} << 10;

class Planner {
 public:
  Planner(const Schedule& schedule, const std::vector<bool>& donated, bool lends_outputs, Program& program)
      : tasks_(schedule.tasks),
        blocks_(schedule.blocks),
        program_(program),
        last_read_(blocks_.size()),
        holds_memory_(donated),
        lender_of_(blocks_.size()),
        allocation_of_(blocks_.size()) {
    holds_memory_.resize(blocks_.size());
    for (std::size_t step = 0; step < tasks_.size(); ++step) {
      for (const BlockId block : tasks_[step].reads) last_read_[block] = step;
      for (const BlockId block : tasks_[step].writes) {
        const auto [bytes, address] = blocks_[block];
        if (lends_outputs && address.space == Address::Space::output && bytes >= kSmallestLoan)
          lenders_.push_back({address.index, step, bytes});
      }
    }
  }

  void run() {
    program_.donors.resize(program_.outputs.size());
    for (std::size_t step = 0; step < tasks_.size(); ++step) plan_step(step);
    donate_spent_inputs();
    program_.arena_bytes = repack(allocations_, arena_.size());
    for (std::size_t step = 0; step < tasks_.size(); ++step) write_addresses(step);
  }

 private:
  void plan_step(std::size_t index) {
    const Task& task = tasks_[index];
    for (std::size_t output = 0; output < task.writes.size(); ++output) place(index, output);
    const std::size_t scratch_bytes = program_.steps[index].kernel->scratch_bytes();
    const std::size_t scratch = arena_.take(scratch_bytes);
    arena_.give_back(scratch, scratch_bytes);
    scratch_of_.push_back(record(scratch, scratch_bytes, index));
    for (const auto* touched : {&task.reads, &task.writes}) {
      for (const BlockId block : *touched) {
        if (!holds_memory_[block] || blocks_[block].address.space != Address::Space::arena ||
            last_read_[block] > index)
          continue;
        arena_of(block).give_back(blocks_[block].address.offset, blocks_[block].bytes);
        holds_memory_[block] = false;
        if (allocation_of_[block]) allocations_[*allocation_of_[block]].last_step = index;
      }
    }
  }

  /// Notes memory that was taken from the arena. Gives its place in `allocations_`, or nothing for no bytes.
  std::optional<std::size_t> record(std::size_t offset, std::size_t bytes, std::size_t step) {
    if (bytes == 0) return std::nullopt;
    allocations_.push_back({bytes, step, step, offset});
    return allocations_.size() - 1;
  }

  void write_addresses(std::size_t index) {
    const Task& task = tasks_[index];
    Step& step = program_.steps[index];
    for (std::size_t input = 0; input < task.reads.size(); ++input) {
      const Layout& layout = step.spec.inputs[input];
      step.inputs[input] = address_of(task.reads[input]);
      if (layout.size() > 0) step.inputs[input].offset += layout.offset * size_of(layout.dtype);
    }
    std::ranges::transform(task.writes, step.outputs.begin(),
                           [&](BlockId block) { return address_of(block); });
    step.scratch_offset = scratch_of_[index] ? allocations_[*scratch_of_[index]].offset : 0;
  }

  void place(std::size_t step, std::size_t output) {
    const BlockId id = tasks_[step].writes[output];
    Address& address = blocks_[id].address;
    const bool in_arena = address.space == Address::Space::arena;
    const std::optional<BlockId> source =
        overwritable(step, output, in_arena ? Address::Space::arena : Address::Space::input);
    if (source) holds_memory_[*source] = false;
    if (in_arena) {
      lender_of_[id] = source ? lender_of_[*source] : find_lender(id, step);
      address.offset = source ? blocks_[*source].address.offset : arena_of(id).take(blocks_[id].bytes);
      if (lender_of_[id] == nullptr)
        allocation_of_[id] =
            source ? allocation_of_[*source] : record(address.offset, blocks_[id].bytes, step);
      holds_memory_[id] = true;
    } else {
      program_.donors[address.index] = source;
    }
  }

  [[nodiscard]] std::size_t last_use(BlockId block, std::size_t written_at) const {
    return last_read_[block].value_or(written_at);
  }

  /// Of the outputs that are written only after the block's last use, the first that has room. Null if none
  /// has.
  Lender* find_lender(BlockId block, std::size_t step) {
    const std::size_t bytes = blocks_[block].bytes;
    if (bytes < kSmallestLoan) return nullptr;
    const auto later = std::ranges::upper_bound(lenders_, last_use(block, step), {}, &Lender::written_at);
    const auto found = std::find_if(later, lenders_.end(), [&](const Lender& lender) {
      return lender.arena.has_room(bytes, lender.bytes);
    });
    return found != lenders_.end() ? &*found : nullptr;
  }

  Arena& arena_of(BlockId block) { return lender_of_[block] != nullptr ? lender_of_[block]->arena : arena_; }

  [[nodiscard]] Address address_of(BlockId block) const {
    if (allocation_of_[block]) return {Address::Space::arena, 0, allocations_[*allocation_of_[block]].offset};
    const Lender* const lender = lender_of_[block];
    return lender != nullptr ? Address{Address::Space::output, lender->output, blocks_[block].address.offset}
                             : blocks_[block].address;
  }

  /// A block of `space` that this step reads for the last time, and may write the output over.
  [[nodiscard]] std::optional<BlockId> overwritable(std::size_t index, std::size_t output,
                                                    Address::Space space) const {
    const Task& task = tasks_[index];
    const Step& step = program_.steps[index];
    const std::size_t bytes = blocks_[task.writes[output]].bytes;
    for (const BlockId block : task.reads) {
      bool possible = holds_memory_[block] && blocks_[block].address.space == space &&
                      blocks_[block].bytes == bytes && last_read_[block] == index &&
                      (lender_of_[block] == nullptr ||
                       lender_of_[block]->written_at > last_use(task.writes[output], index));
      for (std::size_t input = 0; possible && input < task.reads.size(); ++input) {
        if (task.reads[input] != block) continue;
        const Layout& layout = step.spec.inputs[input];
        possible = layout.is_dense() && layout.size() * size_of(layout.dtype) == bytes &&
                   step.kernel->can_overwrite(input, output);
      }
      if (possible) return block;
    }
    return std::nullopt;
  }

  /// Gives the outputs that still have no donor the inputs that were last read before they are written.
  void donate_spent_inputs() {
    for (std::size_t step = 0; step < tasks_.size(); ++step) {
      for (const BlockId id : tasks_[step].writes) {
        if (blocks_[id].address.space != Address::Space::output) continue;
        std::optional<std::size_t>& donor = program_.donors[blocks_[id].address.index];
        for (BlockId input = 0; !donor && input < program_.inputs.size(); ++input) {
          if (!holds_memory_[input] || blocks_[input].bytes != blocks_[id].bytes || last_read_[input] >= step)
            continue;
          donor = input;
          holds_memory_[input] = false;
        }
      }
    }
  }

  const std::vector<Task>& tasks_;
  std::vector<Block> blocks_;
  Program& program_;
  Arena arena_;
  /// By block. An empty one compares below every step.
  std::vector<std::optional<std::size_t>> last_read_;
  /// By block: whether it has memory to pass on, in the arena or by donation.
  std::vector<bool> holds_memory_;
  /// In the order in which they are written.
  std::vector<Lender> lenders_;
  /// By block. Null for one that lies in the arena, or is no temporary.
  std::vector<Lender*> lender_of_;
  /// What was taken from the arena, and which of those each block and each step's scratch memory has.
  std::vector<Allocation> allocations_;
  std::vector<std::optional<std::size_t>> allocation_of_, scratch_of_;
};

}  // namespace

void plan_memory(const Schedule& schedule, const std::vector<bool>& donated, const Backend& backend,
                 Program& program) {
  // An output may turn out to be the memory of a donated input. A loop's outputs may be unaligned, which only
  // a CPU allows.
  const bool lends_outputs = std::ranges::count(donated, true) == 0 && backend.uses_host_memory();
  Planner(schedule, donated, lends_outputs, program).run();
}

}  // namespace shoal::detail
