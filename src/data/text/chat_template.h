#pragma once

// The three ways to write a chat that Shoal has: ChatML, Llama 3's and Mistral's. A model's own template is a
// program, which Shoal never runs. It reads what that program can write, and takes it for one of the three
// only if it writes nothing else.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "data/text/tokenizer.h"
#include "shoal/data.h"

namespace shoal::detail {

struct RenderedChat {
  std::string text;
  /// What came from the messages, and the assistant's turns with the tokens that end them.
  std::vector<ByteRange> typed{}, answers{};
};

struct ChatTemplate {
  /// `begin` and `end` are the texts of the model's first and last token. Throws InvalidArgument, with what
  /// it does not know, for any other template.
  static ChatTemplate recognise(std::string_view source, const std::string& begin, const std::string& end);

  /// Throws, with `name`, for a chat that the template has no way to write.
  [[nodiscard]] RenderedChat render(std::vector<data::Message> messages, bool asks_for_answer,
                                    std::string_view name) const;

  /// How the turns of one role are written.
  struct Turn {
    std::string before, after;
    bool trims = false;
  };
  enum class SystemPlace : std::uint8_t { own_turn, first_question, last_question, nowhere };

  std::string start{};
  Turn system{}, user{}, assistant{};
  /// The start of `assistant.after`, which the model says itself.
  std::string end_of_turn{};
  /// For a chat that has no system message.
  std::optional<std::string> default_system{};
  /// Llama 3.1 puts dates before the first system message.
  std::string system_preamble{};
  /// Anywhere but in a turn of its own, questions and answers also have to alternate.
  SystemPlace system_place = SystemPlace::own_turn;
  /// Qwen3 gives the last answer a part for its reasoning, and takes that part out of the earlier ones.
  bool reasons = false;
};

/// A template of ChatML for a model that has none. `begin` may be empty.
std::string chatml_source(const std::string& begin, const std::string& end);

/// From a list of {"role": ..., "content": ...}, as OpenAI's API has them. Throws, with `name`, for anything
/// that would be lost, such as a tool call or an image.
std::vector<data::Message> parse_messages(const nlohmann::json& list, std::string_view name);

}  // namespace shoal::detail
