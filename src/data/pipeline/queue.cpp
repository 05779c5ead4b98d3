// Each call puts a request in line and serves whatever can now move, for its own thread or for others. So the
// order of service does not depend on which thread wakes first, and a thread wakes only when its call is
// done.

#include "shoal/queue.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "base/fail.h"
#include "base/text.h"
#include "base/waiting.h"
#include "data/permutation.h"
#include "data/pipeline/stacking.h"
#include "shoal/dataset.h"

namespace shoal::data {
namespace {

using detail::fail;

/// A call, on the stack of its thread.
struct Request {
  enum class Action : std::uint8_t { enqueue, close, dequeue_exactly, dequeue_up_to };

  Action action;
  /// Those to put in, or those gathered so far.
  std::vector<Element> elements{};
  /// How many went in, or how many are wanted.
  std::size_t count = 0;
  bool done = false, borrows = false;
  std::exception_ptr error{};
  std::condition_variable finished{};
};
using Action = Request::Action;

bool fits(const Component& component, const Value& value, std::size_t batch_axes) {
  if (type_of(value) != component.type) return false;
  const auto extent_fits = [](std::int64_t wanted, std::int64_t extent) {
    return wanted < 0 || wanted == extent;
  };
  return !component.shape ||
         std::ranges::equal(*component.shape, std::span(shape_of(value)).subspan(batch_axes), extent_fits);
}

std::string describe(const Component& component) {
  return std::string(detail::type_name(component.type)) +
         (component.shape ? shoal::to_string(*component.shape) : "");
}

Value empty_batch(const Component& component) {
  Shape shape{0};
  for (const std::int64_t extent : component.shape.value())
    shape.push_back(std::max<std::int64_t>(extent, 0));
  if (component.type == ValueType(kBytes)) return Bytes({}, shape);
  return Array::from_bytes(std::get<DType>(component.type), shape, {});
}

}  // namespace

class Queue::State {
 public:
  State(Kind kind, QueueOptions options, std::int64_t reserve, std::uint64_t seed)
      : kind_(kind),
        name_(options.name.empty() ? "the queue" : fmt::format("the queue \"{}\"", options.name)),
        capacity_(options.capacity < 0 ? SIZE_MAX : static_cast<std::size_t>(options.capacity)),
        reserve_(static_cast<std::size_t>(reserve)),
        components_(std::move(options.components)),
        random_(detail::mix(seed)) {
    if (kind == Kind::random && (reserve < 0 || reserve_ >= capacity_)) {
      fail(
          "RandomShuffleQueue: min_after_dequeue is {}. Make it at least 0, and less than the capacity of "
          "{}.",
          reserve, options.capacity);
    }
    for (const Component& component : components_) {
      const auto is_open = [](std::int64_t extent) { return extent < 0; };
      if (kind != Kind::padding && component.shape && std::ranges::any_of(*component.shape, is_open))
        fail("{} has the component {}. Give every extent, or use a PaddingFIFOQueue.", name_,
             describe(component));
    }
  }

  void enqueue(Element element, bool many, const WaitLimit& limit) {
    Request request{Action::enqueue};
    const std::int64_t rows = many ? detail::count_rows("enqueue_many", element) : 0;
    for (std::int64_t row = 0; row < rows; ++row) request.elements.push_back(detail::row_of(element, row));
    std::unique_lock lock(mutex_);
    check(element, many ? 1 : 0);
    if (!many) request.elements.push_back(std::move(element));
    if (!request.elements.empty()) perform(request, producers_, lock, limit);
  }

  Element dequeue(const WaitLimit& limit, const Approve& approve = {}) {
    Request request{Action::dequeue_exactly, {}, 1};
    std::unique_lock lock(mutex_);
    take(request, lock, limit, approve);
    return std::move(request.elements.front());
  }

  Element dequeue_batch(Action action, std::int64_t count, const WaitLimit& limit,
                        const Approve& approve = {}) {
    if (count < 0) fail("{} was asked for {} elements. Ask for 0 or more.", name_, count);
    Request request{action, {}, static_cast<std::size_t>(count)};
    std::unique_lock lock(mutex_);
    if (!std::ranges::all_of(components_,
                             [](const Component& component) { return component.shape.has_value(); }))
      fail("{} cannot give batches, since a component has no shape. Give each one, or use dequeue.", name_);
    if (count == 0) {
      std::vector<Value> values;
      for (const Component& component : components_) values.push_back(empty_batch(component));
      return first_ ? first_->with_values(std::move(values)) : Element(std::move(values));
    }
    take(request, lock, limit, approve);
    lock.unlock();
    const PaddingOptions to_longest;
    return detail::stack_elements("dequeue_many", request.elements,
                                  kind_ == Kind::padding ? &to_longest : nullptr);
  }

  void close(const WaitLimit& limit) {
    Request request{Action::close};
    std::unique_lock lock(mutex_);
    perform(request, producers_, lock, limit);
  }

  void close_now(std::exception_ptr error) {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    if (!error_) error_ = std::move(error);
    serve();
  }

  std::int64_t size() const {
    return locked([&] { return std::ssize(elements_); });
  }
  bool is_closed() const {
    return locked([&] { return closed_; });
  }
  std::int64_t waiting() const {
    return locked([&] { return std::ssize(producers_) + std::ssize(consumers_); });
  }

 private:
  using Line = std::deque<Request*>;

  template <class Read>
  std::invoke_result_t<Read> locked(const Read& read) const {
    const std::lock_guard lock(mutex_);
    return read();
  }

  void check(const Element& element, std::size_t batch_axes) {
    if (components_.empty()) {
      for (const Value& value : element.values()) {
        Shape shape(shape_of(value).begin() + static_cast<std::ptrdiff_t>(batch_axes), shape_of(value).end());
        if (kind_ == Kind::padding) std::ranges::fill(shape, -1);
        components_.push_back({type_of(value), std::move(shape)});
      }
    }
    const auto fit = [&](const Component& component, const Value& value) {
      return fits(component, value, batch_axes);
    };
    if (element.size() == 0 || !std::ranges::equal(components_, element.values(), fit)) {
      fail("{} takes {}({}), but was given {}. Convert or reshape the element.", name_,
           batch_axes > 0 ? "rows of " : "", detail::join(components_, describe), to_string(element));
    }
    if (!first_) first_ = element.with_values(std::vector<Value>(element.size(), Bytes("")));
    if (!first_->same_paths(element))
      fail("{} was given {}, whose leaves are named unlike those before. Name them alike.", name_,
           to_string(element));
  }

  void perform(Request& request, Line& line, std::unique_lock<std::mutex>& lock, const WaitLimit& limit) {
    // A caller that has gone must not take an element with it.
    if (limit.cancellation.cancelled() && !error_) fail<Cancelled>("a call of {} was cancelled.", name_);
    line.push_back(&request);
    serve();
    try {
      if (!request.done) {
        detail::wait_until(request.finished, lock, limit,
                           (&line == &producers_ ? "room in " : "elements of ") + name_,
                           [&] { return request.done; });
      }
    } catch (const DeadlineExceeded& error) {
      throw DeadlineExceeded(error.what() + withdraw(request, line));
    } catch (const Cancelled& error) {
      throw Cancelled(error.what() + withdraw(request, line));
    }
    if (request.error) std::rethrow_exception(request.error);
  }

  void take(Request& request, std::unique_lock<std::mutex>& lock, const WaitLimit& limit,
            const Approve& approve) {
    request.borrows = approve != nullptr;
    perform(request, consumers_, lock, limit);
    if (!approve) return;
    lock.unlock();
    std::exception_ptr refusal;
    try {
      approve(request.elements);
    } catch (...) {
      refusal = std::current_exception();
    }
    lock.lock();
    if (refusal) put_back(request);
    --loans_;
    serve();
    if (refusal) std::rethrow_exception(refusal);
  }

  /// Returns what the error should add.
  std::string withdraw(Request& request, Line& line) {
    std::erase(line, &request);
    if (&line == &consumers_) put_back(request);
    serve();
    return progress_of(request);
  }

  static std::string progress_of(const Request& request) {
    if (request.action != Action::enqueue || request.elements.size() == 1) return "";
    return fmt::format(" {} of the {} elements went in.", request.count, request.elements.size());
  }

  void put_back(Request& request) {
    elements_.insert(elements_.begin(), std::move_iterator(request.elements.begin()),
                     std::move_iterator(request.elements.end()));
    request.elements.clear();
  }

  void serve() {
    for (bool moved = true; moved;) {
      moved = !producers_.empty() && advance_producer(*producers_.front());
      moved = (!consumers_.empty() && advance_consumer(*consumers_.front())) || moved;
    }
  }

  static bool finish(Line& line, std::exception_ptr error = nullptr) {
    Request& request = *line.front();
    line.pop_front();
    request.error = std::move(error);
    request.done = true;
    request.finished.notify_one();
    return true;
  }

  /// These two return whether anything changed.
  bool advance_producer(Request& request) {
    if (error_) return finish(producers_, error_);
    if (closed_)
      return finish(producers_,
                    std::make_exception_ptr(Cancelled(name_ + " is closed." + progress_of(request))));
    closed_ = request.action == Action::close;
    const std::size_t before = request.count;
    while (request.count < request.elements.size() && elements_.size() < capacity_)
      elements_.push_back(std::move(request.elements[request.count++]));
    return request.count == request.elements.size() ? finish(producers_) : request.count > before;
  }

  bool advance_consumer(Request& request) {
    if (error_) return finish(consumers_, error_);
    const std::size_t before = request.elements.size();
    const std::size_t present = before + elements_.size();
    if (closed_ && present < (request.action == Action::dequeue_up_to ? 1 : request.count)) {
      if (loans_ > 0) return false;
      put_back(request);
      return finish(
          consumers_,
          std::make_exception_ptr(OutOfRange(fmt::format(
              "{} is closed, and has {} of the {} elements asked for.", name_, present, request.count))));
    }
    while (request.elements.size() < request.count && elements_.size() > (closed_ ? 0 : reserve_)) {
      if (kind_ == Kind::random)
        std::swap(elements_[detail::mix(random_++) % elements_.size()], elements_.front());
      request.elements.push_back(std::move(elements_.front()));
      elements_.pop_front();
    }
    if (request.elements.size() < request.count && !closed_) return request.elements.size() > before;
    loans_ += request.borrows ? 1 : 0;
    return finish(consumers_);
  }

  const Kind kind_;
  const std::string name_;
  const std::size_t capacity_, reserve_;

  mutable std::mutex mutex_;
  std::vector<Component> components_;
  /// The paths of the first element, which all must have.
  std::optional<Element> first_;
  std::uint64_t random_;
  std::deque<Element> elements_;
  Line producers_, consumers_;
  /// Dequeues whose elements may still come back, so that it is too early to say that there are none.
  int loans_ = 0;
  bool closed_ = false;
  std::exception_ptr error_;
};

Queue::Queue(Kind kind, QueueOptions options, std::int64_t min_after_dequeue, std::uint64_t seed)
    : state_(std::make_shared<State>(kind, std::move(options), min_after_dequeue, seed)) {}

void Queue::enqueue(Element element, const WaitLimit& limit) const {
  state_->enqueue(std::move(element), /*many=*/false, limit);
}
void Queue::enqueue_many(const Element& batch, const WaitLimit& limit) const {
  state_->enqueue(detail::contiguous(batch), /*many=*/true, limit);
}
Element Queue::dequeue(const WaitLimit& limit) const { return state_->dequeue(limit); }
Element Queue::dequeue_many(std::int64_t count, const WaitLimit& limit) const {
  return state_->dequeue_batch(Action::dequeue_exactly, count, limit);
}
Element Queue::dequeue_up_to(std::int64_t count, const WaitLimit& limit) const {
  return state_->dequeue_batch(Action::dequeue_up_to, count, limit);
}
Element Queue::dequeue_approved(std::optional<std::int64_t> count, bool up_to, const Approve& approve,
                                const WaitLimit& limit) const {
  if (!count) return state_->dequeue(limit, approve);
  return state_->dequeue_batch(up_to ? Action::dequeue_up_to : Action::dequeue_exactly, *count, limit,
                               approve);
}
void Queue::close(const WaitLimit& limit) const { state_->close(limit); }
void Queue::close_and_cancel() const { state_->close_now(nullptr); }
void Queue::abort(std::exception_ptr error) const { state_->close_now(std::move(error)); }
std::int64_t Queue::size() const { return state_->size(); }
bool Queue::is_closed() const { return state_->is_closed(); }
std::int64_t Queue::waiting() const { return state_->waiting(); }

}  // namespace shoal::data
