#include "comm/channel.h"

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

std::vector<int> Channel::peers() const {
  std::vector<int> others;
  for (int step = 1; step < size(); ++step) others.push_back((index() + step) % size());
  return others;
}

int Channel::tag(Round round) const {
  return number_ * (static_cast<int>(Round::second) + 1) + static_cast<int>(round);
}

void Channel::send(Transfers& transfers, int peer, std::span<const std::byte> bytes, Round round) const {
  links_.send(transfers, process(peer), tag(round), bytes);
}

void Channel::receive(Transfers& transfers, int peer, std::span<std::byte> bytes, Round round) const {
  links_.receive(transfers, process(peer), tag(round), bytes);
}

void Channel::all_gather(std::span<std::byte> all, Round round) const {
  const std::size_t part = all.size() / size();
  Transfers transfers;
  for (const int peer : peers()) receive(transfers, peer, all.subspan(peer * part, part), round);
  for (const int peer : peers()) send(transfers, peer, all.subspan(index() * part, part), round);
  finish(transfers);
}

std::vector<std::string> Channel::all_gather(const std::string& own) const {
  std::vector<std::uint64_t> lengths(size(), own.size());
  all_gather(std::as_writable_bytes(std::span(lengths)));
  std::vector<std::string> texts(size());
  texts[index()] = own;
  Transfers transfers;
  for (const int peer : peers()) {
    texts[peer].resize(lengths[peer]);
    receive(transfers, peer, std::as_writable_bytes(std::span(texts[peer])));
    send(transfers, peer, std::as_bytes(std::span(own)));
  }
  finish(transfers);
  return texts;
}

std::vector<Note> Channel::meet(const Note& note) const {
  // Of one size whatever the collective, since Gloo cannot survive a message that is longer than expected.
  struct Header {
    std::uint64_t hash;
    Note note;
  };
  links_.check();
  std::vector<Header> headers(size(), {hash_of(purpose_), note});
  all_gather(std::as_writable_bytes(std::span(headers)), Round::meeting);
  std::vector<Note> notes;
  for (const Header& header : headers) {
    if (header.hash != headers.front().hash) {
      const std::vector<std::string> fingerprints = all_gather(std::string(purpose_));
      try {
        // The first to throw may take the group down, so it waits until all can name the difference.
        all_gather(std::as_writable_bytes(std::span(headers)), Round::meeting);
      } catch (const WorkerLost&) {  // NOLINT(bugprone-empty-catch): the disagreement is the cause.
      }
      const auto other = static_cast<int>(notes.size());
      fail_to_agree(links_.rank(process(0)), fingerprints.front(), links_.rank(process(other)),
                    fingerprints[other]);
    }
    notes.push_back(header.note);
  }
  return notes;
}

}  // namespace shoal::detail
