#pragma once

// What a tokenizer does to a text before it joins bytes: its normalizers and pre-tokenizers.

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "base/function_ref.h"

namespace shoal::detail {

/// Where a part of a text lies. Some steps put a space before a part, but never within a text.
enum class TextPlace : std::uint8_t { start, after_cut, continued };

using Normalizer = std::function<std::string(std::string_view text, TextPlace place)>;

using TakeWord = FunctionRef<void(std::string_view word, TextPlace place)>;
using PreTokenizer = std::function<void(std::string_view text, TextPlace place, TakeWord take)>;

// From one step's entry in a tokenizer.json. They throw, with `name`, for a type that Shoal lacks.
Normalizer parse_normalizer(const nlohmann::json& step, std::string_view name);
PreTokenizer parse_pre_tokenizer(const nlohmann::json& step, std::string_view name);

/// Of a Metaspace step: whether it puts a space before the start of a text.
bool prepends_space(const nlohmann::json& metaspace);

[[noreturn]] void refuse_setting(std::string_view name, std::string_view setting,
                                 const nlohmann::json& value);

}  // namespace shoal::detail
