#pragma once

// Collectives between the processes of the job, on host data. In a process that runs alone they are trivial.

#include <string>
#include <vector>

#include "base/function_ref.h"
#include "comm/channel.h"
#include "shoal/weights.h"

namespace shoal::detail {

/// Has the processes meet for `purpose`, runs `exchange`, and counts the time as waiting. Gives their notes.
std::vector<Note> with_processes(const std::string& purpose, const Note& note, const WaitLimit& wait,
                                 FunctionRef<void(const Channel&)> exchange);

/// Everyone's note, by index.
inline std::vector<Note> gather_notes(const std::string& purpose, const Note& own, const WaitLimit& wait) {
  return with_processes(purpose, own, wait, [](const Channel& /*channel*/) {});
}
/// Everyone's text, by index.
std::vector<std::string> gather_texts(const std::string& purpose, const std::string& own,
                                      const WaitLimit& wait);

/// Gives `receivers` the weights of `sender`, which alone passes any. All of those make the call.
Weights broadcast_weights(const Channel& channel, int sender, const std::vector<int>& receivers,
                          const Weights& weights);

/// The indices of the processes whose note starts with a positive number.
std::vector<int> processes_that_say_yes(const std::vector<Note>& answers);

}  // namespace shoal::detail
