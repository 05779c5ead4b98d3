// The stages that read several datasets, or one dataset several times.

#include <algorithm>
#include <array>
#include <deque>
#include <set>
#include <utility>

#include "base/fail.h"
#include "base/waiting.h"
#include "data/pipeline/cursor.h"
#include "data/pipeline/stacking.h"

namespace shoal::data {
namespace {

using detail::Archive;
using detail::Cursor;
using detail::CursorPointer;
using detail::Outcome;

class Repeated final : public Cursor {
 public:
  Repeated(Dataset input, std::int64_t count, std::uint64_t epoch)
      : input_(std::move(input)), count_(count), epoch_(epoch) {}

  std::optional<Element> next(const WaitLimit& limit) override {
    while (round_ != count_ && !barren_) {
      if (!pass_) open();
      if (std::optional<Element> element = pass_->next(limit)) {
        fruitful_ = true;
        return element;
      }
      pass_.reset();
      ++round_;
      barren_ = !std::exchange(fruitful_, false) && count_ < 0;
    }
    return std::nullopt;
  }

  void archive(Archive& archive) override {
    count_ < 0 ? archive.field(round_) : archive.field(round_, count_);
    archive.field(fruitful_);
    archive.field(barren_);
    if (!archive.present(pass_ != nullptr)) return;
    if (archive.reading()) open();
    pass_->archive(archive);
  }

 private:
  void open() { pass_ = input_.stage().open(detail::inner_epoch(epoch_, round_)); }

  Dataset input_;
  std::int64_t count_, round_ = 0;
  std::uint64_t epoch_;
  CursorPointer pass_;
  /// Whether this round has given an element, and whether an endless repeat has had a round without.
  bool fruitful_ = false, barren_ = false;
};

Element join_leaves(const Element& first, const Element& second) {
  std::vector<std::pair<std::string, Value>> leaves;
  std::set<std::string> names;
  for (const Element* part : {&first, &second}) {
    for (std::size_t i = 0; i < part->size(); ++i) {
      leaves.emplace_back(part->path(i), part->values()[i]);
      if (part->has_names()) names.insert(part->path(i));
    }
  }
  if (names.size() != leaves.size()) {
    for (std::size_t i = 0; i < leaves.size(); ++i) leaves[i].first = std::to_string(i);
  }
  return Element::named(std::move(leaves));
}

class Zipped final : public Cursor {
 public:
  Zipped(CursorPointer first, CursorPointer second) : inputs_{std::move(first), std::move(second)} {}

  std::optional<Element> next(const WaitLimit& limit) override {
    // Both move on even past an error, so that they stay in step.
    while (gathered_.size() < inputs_.size() && !ended_) {
      gathered_.push_back(Outcome::of([&] { return inputs_[gathered_.size()]->next(limit); }));
      ended_ = gathered_.back().ended();
      // The caller must not wait for the other input, whose error could also hide this one.
      if (gathered_.back().interrupted()) {
        const Error lost("zip: an interrupt lost one part of this element. Go on, or start a new pass.");
        std::rethrow_exception(std::exchange(gathered_.back().error, std::make_exception_ptr(lost)));
      }
    }
    std::vector<Outcome> parts = std::exchange(gathered_, {});
    if (ended_) return std::nullopt;
    const Element first = std::move(parts[0]).unwrap().value();
    return join_leaves(first, std::move(parts[1]).unwrap().value());
  }

  void archive(Archive& archive) override {
    archive.list(gathered_);
    if (std::ranges::any_of(gathered_, &Outcome::ended)) Archive::damaged();
    archive.field(ended_);
    for (const CursorPointer& input : inputs_) input->archive(archive);
  }

 private:
  std::array<CursorPointer, 2> inputs_;
  std::vector<Outcome> gathered_;
  bool ended_ = false;
};

class Interleaved final : public Cursor {
 public:
  Interleaved(CursorPointer input, std::function<Dataset(const Element&)> expand,
              const InterleaveOptions& options, bool detachable, std::uint64_t epoch)
      : input_(std::move(input)),
        expand_(std::move(expand)),
        options_(options),
        detachable_(detachable),
        epoch_(epoch),
        slots_(static_cast<std::size_t>(options.cycle_length)) {}

  std::optional<Element> next(const WaitLimit& limit) override {
    while (!input_ended_ || open_ > 0) {
      Slot& slot = slots_[static_cast<std::size_t>(turn_)];
      if (!slot.cursor && !input_ended_) {
        std::optional<Element> origin = input_->next(limit);
        input_ended_ = !origin;
        if (origin) open(slot = {std::move(*origin), opened_++});
        continue;
      }
      std::optional<Element> element = slot.cursor ? slot.cursor->next(limit) : std::nullopt;
      if (!element && slot.cursor) {
        slot = {};
        --open_;
      }
      if (!element || ++given_ == options_.block_length) {
        given_ = 0;
        turn_ = (turn_ + 1) % options_.cycle_length;
      }
      if (element) return element;
    }
    return std::nullopt;
  }

  void archive(Archive& archive) override {
    archive.field(turn_, options_.cycle_length - 1);
    archive.field(given_, options_.block_length - 1);
    archive.field(opened_);
    archive.field(input_ended_);
    for (Slot& slot : slots_) {
      if (!archive.present(slot.cursor != nullptr)) continue;
      archive.field(slot.origin);
      archive.field(slot.number);
      if (archive.reading()) open(slot);
      slot.cursor->archive(archive);
    }
    input_->archive(archive);
  }

 private:
  struct Slot {
    /// What the dataset was made from, so that a restored position can make it again.
    Element origin{};
    std::int64_t number = 0;
    CursorPointer cursor{};
  };

  void open(Slot& slot) {
    // Enough for a few turns, so that a thread is not woken for every element.
    constexpr std::int64_t kLeastAhead = 16;
    slot.cursor = expand_(slot.origin).stage().open(detail::inner_epoch(epoch_, slot.number));
    if (options_.parallel) {
      slot.cursor = detail::read_ahead(std::move(slot.cursor), std::max(options_.block_length, kLeastAhead),
                                       detachable_);
    }
    ++open_;
  }

  CursorPointer input_;
  std::function<Dataset(const Element&)> expand_;
  InterleaveOptions options_;
  bool detachable_;
  std::uint64_t epoch_;
  std::vector<Slot> slots_;
  /// The slot whose turn it is, and what it has given in this turn.
  std::int64_t turn_ = 0, given_ = 0;
  std::int64_t open_ = 0, opened_ = 0;
  bool input_ended_ = false;
};

Dataset interleaved(const Dataset& input, detail::Description description,
                    std::function<Dataset(const Element&)> expand,
                    const InterleaveOptions& options = {.cycle_length = 1}) {
  return detail::make_dataset(
      {std::move(description), [input, expand = std::move(expand), options](std::uint64_t epoch) {
         return std::make_unique<Interleaved>(input.stage().open(epoch), expand, options,
                                              input.stage().detachable, epoch);
       }});
}

/// The one pass over the input that all cursors of a cache share. Whoever is ahead extends it.
class Cache {
 public:
  explicit Cache(Dataset input) : input_(std::move(input)) {}

  Outcome at(std::int64_t index, const WaitLimit& limit) {
    const detail::TimedMutex::Lock held(in_use_, limit, "another iterator to fill the cache");
    while (input_ && index >= std::ssize(kept_)) {
      if (!pass_) pass_ = input_->stage().open(0);
      Outcome outcome = Outcome::of([&] { return pass_->next(limit); });
      if (outcome.interrupted()) {
        // The pass has lost an element, and a generator all the rest. So the next call starts another.
        pass_.reset();
        kept_.clear();
        return outcome;
      }
      if (outcome.ended()) {
        pass_.reset();
        input_.reset();
      } else {
        kept_.push_back(std::move(outcome));
      }
    }
    return index < std::ssize(kept_) ? kept_[static_cast<std::size_t>(index)] : Outcome();
  }

 private:
  detail::TimedMutex in_use_;
  /// Nothing once all its elements are kept.
  std::optional<Dataset> input_;
  CursorPointer pass_;
  std::deque<Outcome> kept_;
};

class Cached final : public Cursor {
 public:
  explicit Cached(std::shared_ptr<Cache> cache) : cache_(std::move(cache)) {}

  std::optional<Element> next(const WaitLimit& limit) override {
    detail::check_cancelled(limit);
    Outcome outcome = cache_->at(index_, limit);
    if (!outcome.ended()) ++index_;
    return std::move(outcome).unwrap();
  }
  void archive(Archive& archive) override { archive.field(index_); }

 private:
  std::shared_ptr<Cache> cache_;
  std::int64_t index_ = 0;
};

}  // namespace

Dataset Dataset::repeat(std::int64_t count) const {
  const bool is_endless = count < 0 || (count > 0 && stage().description.traits().is_endless);
  return detail::make_dataset(
      {stage().description.then(fmt::format("repeat({})", count)).endless_if(is_endless),
       [count, input = *this](std::uint64_t epoch) {
         return std::make_unique<Repeated>(input, count, epoch);
       }});
}

Dataset Dataset::zip(const Dataset& other) const {
  const bool is_endless =
      stage().description.traits().is_endless && other.stage().description.traits().is_endless;
  return detail::make_dataset(
      {stage().description.then("zip", other.stage().description).endless_if(is_endless),
       [other, input = *this](std::uint64_t epoch) {
         // One epoch for both, so that shuffles with one seed keep their rows
         // together.
         return std::make_unique<Zipped>(input.stage().open(epoch), other.stage().open(epoch));
       }});
}

Dataset Dataset::concatenate(const Dataset& other) const {
  if (const auto first = detail::preview(*this)) {
    if (const auto second = detail::preview(other)) detail::check_alike("concatenate", *first, *second);
  }
  return interleaved(range(2), stage().description.then("concatenate", other.stage().description),
                     [first = *this, other](const Element& part) {
                       return part.array().item<std::int64_t>() == 0 ? first : other;
                     });
}

Dataset Dataset::unbatch() const {
  if (const auto first = detail::preview(*this)) detail::count_rows("unbatch", *first);
  return interleaved(*this, stage().description.then("unbatch()"),
                     [](const Element& batch) { return detail::slices_of("unbatch", batch); });
}

Dataset Dataset::flat_map(ElementFunction<Dataset> function) const {
  return interleaved(*this, stage().description.then("flat_map()"), std::move(function.call));
}

Dataset Dataset::interleave(ElementFunction<Dataset> function, const InterleaveOptions& options) const {
  detail::check_positive("interleave", "cycle_length", options.cycle_length);
  detail::check_positive("interleave", "block_length", options.block_length);
  return interleaved(
      *this,
      stage().description.then(fmt::format("interleave({}, {}{})", options.cycle_length, options.block_length,
                                           options.parallel ? ", parallel" : "")),
      std::move(function.call), options);
}

Dataset Dataset::cache() const {
  return detail::make_dataset({stage().description.then("cache()"),
                               [cache = std::make_shared<Cache>(*this)](std::uint64_t /*epoch*/) {
                                 return std::make_unique<Cached>(cache);
                               }});
}

}  // namespace shoal::data
