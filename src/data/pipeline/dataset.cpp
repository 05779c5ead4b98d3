// Iterators, and the datasets that pipelines start from.

#include <utility>

#include "base/fail.h"
#include "data/permutation.h"
#include "data/pipeline/cursor.h"
#include "data/pipeline/stacking.h"
#include "io/file.h"
#include "shoal/maps.h"
#include "shoal/queue.h"

namespace shoal {
namespace detail {
namespace {

using data::Dataset;
using data::Element;

/// Elements that are a function of their index.
class Indexed final : public Cursor {
 public:
  Indexed(std::uint64_t count, std::function<Element(std::uint64_t)> at)
      : count_(count), at_(std::move(at)) {}

  std::optional<Element> next(const WaitLimit& limit) override {
    check_cancelled(limit);
    if (index_ >= count_) return std::nullopt;
    return at_(index_++);
  }
  void archive(Archive& archive) override { archive.field(index_); }

 private:
  std::uint64_t count_, index_ = 0;
  std::function<Element(std::uint64_t)> at_;
};

Dataset indexed(std::string description, std::uint64_t count,
                const std::function<Element(std::uint64_t)>& at) {
  return make_dataset({Description(std::move(description)),
                       [=](std::uint64_t /*epoch*/) { return std::make_unique<Indexed>(count, at); },
                       /*previewable=*/true});
}

class Generated final : public Cursor {
 public:
  explicit Generated(std::function<Dataset::Generator()> start) : start_(std::move(start)) {}

  std::optional<Element> next(const WaitLimit& limit) override { return call(limit).unwrap(); }

  void archive(Archive& archive) override {
    std::int64_t calls = calls_;
    archive.field(calls);
    while (calls_ < calls && !ended_) {
      if (const Outcome skipped = call(archive.limit()); skipped.interrupted())
        std::rethrow_exception(skipped.error);
    }
  }

 private:
  Outcome call(const WaitLimit& limit) {
    check_cancelled(limit);
    if (ended_) return {};
    if (!generator_) generator_ = start_();
    Outcome outcome = Outcome::of([&]() -> std::optional<Element> {
      try {
        return generator_(limit);
      } catch (const OutOfRange&) {
        return std::nullopt;
      }
    });
    ++calls_;
    ended_ = outcome.ended();
    return outcome;
  }

  std::function<Dataset::Generator()> start_;
  Dataset::Generator generator_;
  std::int64_t calls_ = 0;
  bool ended_ = false;
};

class Dequeued final : public Cursor {
 public:
  explicit Dequeued(data::Queue queue) : queue_(std::move(queue)) {}

  std::optional<Element> next(const WaitLimit& limit) override {
    try {
      return queue_.dequeue(limit);
    } catch (const OutOfRange&) {
      return std::nullopt;
    }
  }
  void archive(Archive& /*archive*/) override {
    fail(
        "a dataset that takes from a queue has no position to save. Read from files or a generator instead.");
  }

 private:
  data::Queue queue_;
};

}  // namespace

Dataset make_dataset(Stage stage) { return Dataset(std::make_shared<const Stage>(std::move(stage))); }

std::optional<Element> preview(const Dataset& dataset) {
  if (!dataset.stage().previewable) return std::nullopt;
  const Outcome first = Outcome::of([&] { return dataset.iterator().next(); });
  if (first.interrupted()) std::rethrow_exception(first.error);
  return first.element;
}

std::uint64_t inner_epoch(std::uint64_t epoch, std::int64_t index) {
  return mix(epoch) + static_cast<std::uint64_t>(index);
}

void check_cancelled(const WaitLimit& limit) {
  if (limit.cancellation.cancelled()) fail<Cancelled>("cancelled while reading a dataset.");
}

void check_positive(std::string_view caller, std::string_view name, std::int64_t value) {
  if (value < 1) fail("{}: {} is {}. Use 1 or more.", caller, name, value);
}

Dataset slices_of(std::string_view caller, const Element& batch) {
  const std::int64_t rows = count_rows(caller, batch);
  return indexed(fmt::format("from_tensor_slices({} rows)", rows), static_cast<std::uint64_t>(rows),
                 [whole = contiguous(batch)](std::uint64_t row) {
                   return row_of(whole, static_cast<std::int64_t>(row));
                 });
}

}  // namespace detail

namespace data {

Iterator::Iterator(std::shared_ptr<const detail::Stage> stage, std::uint64_t epoch)
    : stage_(std::move(stage)), epoch_(epoch), cursor_(stage_->open(epoch)) {}
Iterator::Iterator(Iterator&& other) noexcept = default;
Iterator& Iterator::operator=(Iterator&& other) noexcept = default;
Iterator::~Iterator() = default;

std::optional<Element> Iterator::next(const WaitLimit& limit) { return cursor_->next(limit); }

std::string Iterator::save(const WaitLimit& limit) {
  detail::Archive archive(limit);
  std::string description = stage_->description.text();
  archive.field(description);
  archive.field(epoch_);
  cursor_->archive(archive);
  return archive.finish();
}

Iterator Dataset::iterator(std::uint64_t epoch) const { return {stage_, epoch}; }

Iterator Dataset::restore(std::string_view saved, const WaitLimit& limit) const {
  detail::Archive archive(saved, limit);
  std::string description;
  archive.field(description);
  if (const std::string own = stage_->description.text(); description != own) {
    detail::fail("restore: the position is of {}, but this dataset is {}. Build the same stages.",
                 description, own);
  }
  std::uint64_t epoch = 0;
  archive.field(epoch);
  Iterator restored = iterator(epoch);
  restored.cursor_->archive(archive);
  return restored;
}

Iterator::Position Dataset::begin() const {
  return Iterator::Position(std::make_shared<Iterator>(iterator()));
}

Dataset Dataset::range(std::int64_t start, std::int64_t stop, std::int64_t step) {
  if (step == 0) detail::fail("range: the step is 0. Use a positive or a negative one.");
  // Unsigned, so that the distance between any two bounds fits.
  const auto word = [](std::int64_t value) { return static_cast<std::uint64_t>(value); };
  std::uint64_t count = 0;
  if (step > 0 && start < stop) count = (word(stop) - word(start) - 1) / word(step) + 1;
  if (step < 0 && start > stop) count = (word(start) - word(stop) - 1) / -word(step) + 1;
  return detail::indexed(fmt::format("range({}, {}, {})", start, stop, step), count,
                         [=](std::uint64_t index) {
                           const std::uint64_t value = word(start) + index * word(step);
                           return Array::from_bytes(DType::i64, {}, std::as_bytes(std::span(&value, 1)));
                         });
}

Dataset Dataset::from_tensors(Element element) {
  return detail::indexed("from_tensors()", 1,
                         [element = std::move(element)](std::uint64_t /*index*/) { return element; });
}

Dataset Dataset::from_tensor_slices(const Element& batch, std::optional<Device> device) {
  std::vector<Value> values = batch.values();
  for (Value& value : values) {
    if (auto* array = std::get_if<Array>(&value); array != nullptr && device)
      *array = device_put(*array, *device);
  }
  return detail::slices_of("from_tensor_slices", batch.with_values(std::move(values)));
}

Dataset Dataset::from_generator(std::function<Generator()> start) {
  return detail::make_dataset({detail::Description("from_generator()", {.has_generator = true}),
                               [start = std::move(start)](std::uint64_t /*epoch*/) {
                                 return std::make_unique<detail::Generated>(start);
                               }});
}

Dataset Dataset::from_queue(const Queue& queue) {
  return detail::make_dataset(
      {detail::Description("from_queue()", {.is_live = true}),
       [queue](std::uint64_t /*epoch*/) { return std::make_unique<detail::Dequeued>(queue); }});
}

Dataset Dataset::list_files(const std::string& pattern) {
  const std::vector<std::filesystem::path> files = detail::match_files(pattern);
  return from_tensor_slices(Bytes(std::vector<std::string>(files.begin(), files.end())));
}

}  // namespace data
}  // namespace shoal
