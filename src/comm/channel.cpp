#include "comm/channel.h"

#include <algorithm>
#include <cstdint>

#include "base/fail.h"
#include "shoal/processes.h"

namespace shoal::detail {
namespace {

/// FNV-1a, which unlike std::hash is the same in every build.
std::uint64_t hash_of(std::string_view text) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001B3;
  return hash;
}

}  // namespace

void fail_to_agree(int rank, std::string_view fingerprint, int other_rank, std::string_view other) {
  fail(
      "ranks disagree: rank {} is in {}, but rank {} is in {}. Every rank has to make the same collectives "
      "in "
      "the same order.",
      rank, fingerprint, other_rank, other);
}

int Channel::tag(Round round) const {
  return number_ * (static_cast<int>(Round::reply) + 1) + static_cast<int>(round);
}

void Channel::send(Transfers& transfers, int peer, std::span<const std::byte> bytes, Round round) const {
  links_.send(transfers, process(peer), tag(round), bytes, limit_.cancellation);
}

void Channel::receive(Transfers& transfers, int peer, std::span<std::byte> bytes, Round round) const {
  links_.receive(transfers, process(peer), tag(round), bytes, limit_.cancellation);
}

void Channel::all_gather(std::span<std::byte> all, Round round) const {
  const std::size_t part = all.size() / size();
  Transfers sending;
  for (const ExchangeLevel& level : plan().doubling) {
    const auto of_child = [&](int child) {
      return all.subspan(level.bounds[child] * part, (level.bounds[child + 1] - level.bounds[child]) * part);
    };
    Transfers arriving;
    for (const ExchangeLevel::Edge& edge : level.receives)
      receive(arriving, edge.peer, of_child(edge.child), round);
    for (const ExchangeLevel::Edge& edge : level.sends) send(sending, edge.peer, of_child(edge.child), round);
    finish(arriving);
  }
  finish(sending);
}

void Channel::broadcast(int sender, std::vector<int> receivers,
                        std::span<const std::span<std::byte>> parts) const {
  receivers.insert(receivers.begin(), sender);
  const auto place = static_cast<int>(std::ranges::find(receivers, index()) - receivers.begin());
  if (place == std::ssize(receivers)) return;
  std::vector<Transfers> arriving(parts.size());
  for (std::size_t i = 0; place > 0 && i < parts.size(); ++i)
    receive(arriving[i], receivers[parent_in_broadcast(place)], parts[i]);
  const std::vector<int> children = children_in_broadcast(place, static_cast<int>(receivers.size()));
  Transfers sending;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    finish(arriving[i]);
    for (const int child : children) send(sending, receivers[child], parts[i]);
  }
  finish(sending);
}

std::vector<std::string> Channel::all_gather(const std::string& own) const {
  std::vector<std::uint64_t> lengths(size(), own.size());
  all_gather(std::as_writable_bytes(std::span(lengths)));
  const std::size_t longest = std::ranges::max(lengths);
  std::string all(size() * longest, 0);
  all.replace(index() * longest, own.size(), own);
  all_gather(std::as_writable_bytes(std::span(all)));
  std::vector<std::string> texts;
  for (const std::uint64_t length : lengths) texts.push_back(all.substr(texts.size() * longest, length));
  return texts;
}

std::vector<Note> Channel::meet(const Note& note) const { return meet(note, {})[0]; }

std::array<std::vector<Note>, 2> Channel::meet(const Note& note, const Note& second) const {
  // Of one size whatever the collective, since Gloo cannot survive a message that is longer than expected.
  struct Header {
    std::uint64_t hash;
    Note note, second;
  };
  links_.check();
  std::vector<Header> headers(size(), {hash_of(purpose_), note, second});
  all_gather(std::as_writable_bytes(std::span(headers)), Round::meeting);
  std::array<std::vector<Note>, 2> notes;
  for (const Header& header : headers) {
    if (header.hash != headers.front().hash) {
      const std::vector<std::string> fingerprints = all_gather(std::string(purpose_));
      try {
        // The first to throw may take the group down, so it waits until all can name the difference.
        all_gather(std::as_writable_bytes(std::span(headers)), Round::meeting);
      } catch (const WorkerLost&) {  // NOLINT(bugprone-empty-catch): the disagreement is the cause.
      }
      const auto other = static_cast<int>(notes[0].size());
      fail_to_agree(links_.rank(process(0)), fingerprints.front(), links_.rank(process(other)),
                    fingerprints[other]);
    }
    notes[0].push_back(header.note);
    notes[1].push_back(header.second);
  }
  return notes;
}

}  // namespace shoal::detail
