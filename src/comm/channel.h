#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/links.h"
#include "runtime/process_group.h"

namespace shoal::detail {

/// One ordered series of collectives over the links. Channels with other numbers may be in use meanwhile.
class Channel {
 public:
  /// What follows a meeting travels in up to three rounds, which may overlap. Requests and replies belong to
  /// no collective, and may travel while any number of those go by.
  enum class Round : std::uint8_t { meeting, first, second, third, request, reply };

  using Members = Links::Members;

  Channel(Links& links, int number, const WaitLimit& limit, std::string_view purpose)
      : Channel(links, {0, 1, links.size()}, number, limit, purpose) {}
  Channel(Links& links, Members members, int number, const WaitLimit& limit, std::string_view purpose)
      : links_(links), members_(members), number_(number), limit_(limit), purpose_(purpose) {}

  [[nodiscard]] int index() const { return (links_.index() - members_.first) / members_.stride; }
  [[nodiscard]] int size() const { return members_.count; }
  [[nodiscard]] const ExchangePlan& plan() const { return links_.plan_for(members_); }

  /// See `ProcessGroup::meet`. The purpose is the fingerprint.
  [[nodiscard]] std::vector<Note> meet(const Note& note = {}) const;
  /// The same with a second note, for which it gives everyone's too.
  [[nodiscard]] std::array<std::vector<Note>, 2> meet(const Note& note, const Note& second) const;

  void send(Transfers& transfers, int peer, std::span<const std::byte> bytes,
            Round round = Round::first) const;
  void receive(Transfers& transfers, int peer, std::span<std::byte> bytes, Round round = Round::first) const;
  void finish(Transfers& transfers) const { links_.finish(transfers, limit_, purpose_); }

  /// `all` has one equal part per process, of which this one's is filled in.
  void all_gather(std::span<std::byte> all, Round round = Round::first) const;
  /// Gives `receivers` the parts of `sender`, through a tree of them. Nobody else takes part.
  void broadcast(int sender, std::vector<int> receivers, std::span<const std::span<std::byte>> parts) const;
  /// Everyone's text, of any length.
  [[nodiscard]] std::vector<std::string> all_gather(const std::string& own) const;

 private:
  [[nodiscard]] int tag(Round round) const;
  [[nodiscard]] int process(int member) const { return members_.first + member * members_.stride; }

  Links& links_;
  Members members_;
  int number_;
  const WaitLimit& limit_;
  std::string_view purpose_;
};

/// Throws the error for two ranks that are in different collectives.
[[noreturn]] void fail_to_agree(int rank, std::string_view fingerprint, int other_rank,
                                std::string_view other);

}  // namespace shoal::detail
