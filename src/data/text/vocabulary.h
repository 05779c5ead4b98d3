#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/text/chat_template.h"
#include "data/text/tokenizer.h"
#include "shoal/data.h"

namespace shoal::detail {

struct VocabularyContent {
  std::shared_ptr<const Tokenizer> tokenizer;
  data::TokenizerFiles files;
  /// Set if each token is a character.
  std::optional<std::string> characters{};
  std::optional<std::int32_t> end_of_text{};
  std::vector<std::int32_t> end_tokens{};
  /// A model whose template Shoal lacks can still continue texts, so the reason waits for the first chat.
  std::optional<ChatTemplate> chat{};
  std::string why_no_chat{};
  bool has_own_template = false;
};

}  // namespace shoal::detail
