#pragma once

// What transforms need from the other processes of a job.

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/function_ref.h"
#include "runtime/backend.h"

namespace shoal::detail {

/// The terms [begin, end) of a reduction.
struct TermRange {
  std::int64_t begin = 0, end = 0;
};

/// The largest subtrees of the pairwise tree over `terms` terms that lie within `run`, in order.
std::vector<TermRange> subtrees_within(TermRange run, std::int64_t terms);

/// The reduction of one subtree, with a pointer for each operand.
struct Subtree {
  TermRange terms;
  std::span<const std::byte* const> operands;
};

/// A reduction in the pairwise order whose terms are spread over the processes.
struct AllReduce {
  Collective::Kind kind = Collective::Kind::all_sum;
  std::span<const Type> operands;
  /// Process i has the terms [starts[i], starts[i + 1]).
  std::span<const std::int64_t> starts;
  /// Consecutive subtrees that cover this process's terms.
  std::span<const Subtree> own;
  /// How much travels at a time. It does not change the result.
  std::size_t bucket_bytes = 0;
};

/// Whether the operands from `first` on are written. With `wait` it returns only once they are.
using OperandsReady = FunctionRef<bool(std::size_t first, bool wait)>;

/// A few numbers that a process brings to a meeting.
using Note = std::array<double, 4>;

/// The processes of a job, from one change of membership to the next. All of them make the same calls in the
/// same order. After a failure every call throws WorkerLost: a group is replaced, never repaired.
class ProcessGroup {
 public:
  ProcessGroup() = default;
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  virtual ~ProcessGroup() = default;

  [[nodiscard]] virtual int index() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Throws if the group has failed. It is cheap enough to ask between kernels.
  virtual void check() const = 0;
  /// Fails the group because this process threw `cause`, so that nobody waits for it.
  virtual void abandon(const std::string& cause) = 0;

  /// Opens a collective: throws on every process unless all bring one fingerprint. Gives everyone's note.
  virtual std::vector<Note> meet(const std::string& fingerprint, const Note& note,
                                 const WaitLimit& limit) = 0;
  /// After a meeting. It takes the last operands first, as a backward pass finishes them.
  virtual std::vector<Buffer> reduce(const AllReduce& reduction, OperandsReady ready,
                                     const WaitLimit& limit) = 0;

  /// Communicators for this process's `block` of a mesh. The blocks lie in the row-major grid `processes`.
  virtual std::unique_ptr<CommunicatorGroup> connect(const Shape& block, const Shape& processes) = 0;
};

/// Null in a process that is not part of a job.
std::shared_ptr<ProcessGroup> current_group();
void set_current_group(std::shared_ptr<ProcessGroup> group);
/// The same, and null too if this process is the only one.
std::shared_ptr<ProcessGroup> group_of_several();

/// Call it from a handler.
void abandon_for_current_exception(ProcessGroup& group);

// These feed `traffic_counters()`.
void count_bytes_sent(std::size_t bytes);
void count_message_sent();
void count_wait(std::chrono::steady_clock::time_point since);

}  // namespace shoal::detail
