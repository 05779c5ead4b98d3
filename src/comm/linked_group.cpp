#include "comm/linked_group.h"

#include <fmt/core.h>

#include "comm/all_reduce.h"
#include "comm/thread_transport.h"

namespace shoal::detail {

void LinkedGroup::abandon(const std::string& cause) {
  const std::string_view sentence(cause.data(), cause.size() - (cause.ends_with('.') ? 1 : 0));
  links_.fail(fmt::format("rank {} failed: {}", links_.rank(index()), sentence));
}

std::vector<Note> LinkedGroup::piggybacked(const WaitLimit& limit) {
  if (piggyback_) meet("nothing else", {}, limit);
  return piggybacked_;
}

std::vector<Note> LinkedGroup::meet(const std::string& fingerprint, const Note& note,
                                    const WaitLimit& limit) {
  const auto extra = std::exchange(piggyback_, std::nullopt);
  if (!extra) return channel(fingerprint, limit).meet(note);
  auto [notes, extras] =
      channel(fmt::format("{} and {}", extra->first, fingerprint), limit).meet(note, extra->second);
  piggybacked_ = std::move(extras);
  return notes;
}

std::vector<Buffer> LinkedGroup::reduce(const AllReduce& reduction, OperandsReady ready,
                                        const WaitLimit& limit) {
  return all_reduce(channel("a sum over all processes", limit), reduction, ready);
}

std::unique_ptr<CommunicatorGroup> LinkedGroup::connect(const Shape& block, const Shape& processes) {
  return connect_threads(block, &links_, processes);
}

}  // namespace shoal::detail
