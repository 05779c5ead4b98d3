#pragma once

#include <optional>
#include <string_view>
#include <utility>

#include "comm/channel.h"

namespace shoal::detail {

/// The processes at the ends of some links.
class LinkedGroup final : public ProcessGroup {
 public:
  explicit LinkedGroup(Links::Options options) : links_(std::move(options)) {}

  [[nodiscard]] Links& links() { return links_; }
  /// The channel of all collectives outside pmap. It refers to its arguments.
  [[nodiscard]] Channel channel(std::string_view purpose, const WaitLimit& limit) {
    return {links_, 0, limit, purpose};
  }

  /// Has the next `meet` carry this note too, which saves it a meeting of its own. All processes do so
  /// together.
  void piggyback(std::string occasion, const Note& note) { piggyback_ = {std::move(occasion), note}; }
  /// Everyone's such note. It has the processes meet if they have not yet.
  std::vector<Note> piggybacked(const WaitLimit& limit);

  [[nodiscard]] int index() const override { return links_.index(); }
  [[nodiscard]] int size() const override { return links_.size(); }
  void check() const override { links_.check(); }
  void abandon(const std::string& cause) override;
  std::vector<Note> meet(const std::string& fingerprint, const Note& note, const WaitLimit& limit) override;
  std::vector<Buffer> reduce(const AllReduce& reduction, OperandsReady ready,
                             const WaitLimit& limit) override;
  std::unique_ptr<CommunicatorGroup> connect(const Shape& block, const Shape& processes) override;

 private:
  Links links_;
  std::optional<std::pair<std::string, Note>> piggyback_;
  std::vector<Note> piggybacked_;
};

}  // namespace shoal::detail
