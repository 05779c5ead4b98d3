#pragma once

// The files in which Hugging Face's libraries keep a tokenizer.

#include <array>
#include <filesystem>
#include <string>
#include <string_view>

#include "data/text/tokenizer.h"
#include "shoal/data.h"

namespace shoal::detail {

inline constexpr std::string_view kEndOfText = "<|endoftext|>";

inline constexpr const char* kTokenizerFile = "tokenizer.json";
inline constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";
inline constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
inline constexpr const char* kChatTemplateFile = "chat_template.jinja";
inline constexpr const char* kGenerationConfigFile = "generation_config.json";
/// All that a Vocabulary keeps.
inline constexpr std::array kTokenizerFiles{kTokenizerFile, kTokenizerConfigFile, kSpecialTokensFile,
                                            kChatTemplateFile, kGenerationConfigFile};

/// Refuses, by its name, a setting that Shoal cannot honour. `name` is for errors.
TokenTable parse_tokenizer(std::string_view json, std::string_view name);
/// Where the folder has vocab.json and merges.txt instead, it makes a tokenizer.json of them.
data::TokenizerFiles read_tokenizer_files(const std::filesystem::path& folder);

/// For a table of characters, or one that cuts text as GPT-2's does.
std::string tokenizer_json(const TokenTable& table);

}  // namespace shoal::detail
