#pragma once

#include <memory>
#include <string>
#include <utility>

namespace shoal::detail {

/// A stage and those before it, with all that decides their elements, such as "range(0, 5, 1).batch(2)".
/// Stages share the descriptions of their inputs, so a pipeline takes memory in proportion to its length.
class Description {
 public:
  /// What is known of a pipeline without reading it. The datasets that its functions give do not show.
  struct Traits {
    /// It takes from a queue.
    bool is_live = false;
    bool has_generator = false;
    bool is_endless = false;
  };

  explicit Description(std::string source) : Description(std::move(source), Traits{false, false, false}) {}
  Description(std::string source, Traits traits);

  // These throw if the pipeline would be too deep for a thread's stack.

  [[nodiscard]] Description then(std::string stage) const;
  /// For a stage with a second input, as in "range(0, 5, 1).zip(range(0, 3, 1))".
  [[nodiscard]] Description then(std::string stage, const Description& other) const;

  /// The same, for a stage that changes whether the elements end.
  [[nodiscard]] Description endless_if(bool is_endless) const;

  [[nodiscard]] std::string text() const;
  [[nodiscard]] const Traits& traits() const;

 private:
  struct Part;
  explicit Description(Part part);

  std::shared_ptr<const Part> part_;
};

}  // namespace shoal::detail
