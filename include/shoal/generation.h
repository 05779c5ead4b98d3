#pragma once

// Continuing texts and answering chats. For tokens alone, see `Generator` in shoal/models.h.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/pretrained.h"

namespace shoal::models {

struct TextRequest {
  std::string prompt{};
  /// If there are any, they take the place of the prompt, and the text is the assistant's next turn.
  std::vector<data::Message> messages{};
  /// The most tokens to add.
  std::int64_t length = 500;
  /// The text ends before the first of these that it comes to.
  std::vector<std::string> stop{};
  /// Refuses a prompt that is longer than the model's context. Default: false, which reads the end of it.
  bool needs_whole_prompt = false;
  /// Ends the text where the context is full. Default: false, which goes on with a window on the last tokens.
  bool ends_with_context = false;

  /// See SamplingOptions. What is not set comes from the model's generation_config.json, or is the default
  /// there.
  std::optional<double> temperature{}, top_p{}, repetition_penalty{};
  std::optional<std::int64_t> top_k{};
  double presence_penalty = 0, frequency_penalty = 0;
  std::uint64_t seed = 0;
};

/// What a step has added to one text.
struct TextUpdate {
  enum class End : std::uint8_t {
    not_yet,
    /// At a token that ends a text, or at one of `TextRequest::stop`.
    stop,
    length,
    /// The model's logits are not finite.
    diverged,
  };

  /// What `TextGenerator::add` gave.
  std::int64_t id = 0;
  /// The characters that have become whole, and cannot be the start of a stop.
  std::string text{};
  End end = End::not_yet;
  /// So far. The token that ends a text does not count.
  std::int64_t prompt_tokens = 0, new_tokens = 0;

  /// Throws Diverged if that is how it has ended.
  void check() const;
};

/// Generates any number of texts at once. They share each step, in which the weights are read once for all,
/// and may join and leave between steps. On CPUs, no text depends on the others. Use it from one thread at a
/// time.
class TextGenerator {
 public:
  /// No `devices` means all. If the weights do not fit the memory of the first, they are split over them all.
  explicit TextGenerator(const LanguageModel& model, const std::vector<Device>& devices = {});
  TextGenerator(TextGenerator&& other) noexcept;
  TextGenerator& operator=(TextGenerator&& other) noexcept;
  ~TextGenerator();

  /// Gives the text's id. Throws InvalidArgument for a request that the model cannot take.
  std::int64_t add(const TextRequest& request);
  /// Gives up a text that has not ended.
  void remove(std::int64_t id);
  /// Draws a token for each text, or reads a part of its prompt. Those that end are removed.
  std::vector<TextUpdate> step();

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// Generates one text. `take` gets it in parts, and may throw to stop. Returns how many tokens were added.
std::int64_t continue_text(const LanguageModel& model, const TextRequest& request,
                           const std::function<void(const std::string&)>& take,
                           const std::vector<Device>& devices = {});

}  // namespace shoal::models
