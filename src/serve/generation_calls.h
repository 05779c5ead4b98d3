#pragma once

// The requests for text, and their answers: Shoal's own :generate, and OpenAI's completions and chat
// completions.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "serve/http.h"
#include "shoal/generation.h"

namespace shoal::detail {

inline constexpr std::string_view kChatRoute = "/v1/chat/completions";
inline constexpr std::string_view kCompletionRoute = "/v1/completions";
inline constexpr std::string_view kModelsRoute = "/v1/models";

/// One request, from its body to its last answer.
class GenerationCall {
 public:
  GenerationCall() = default;
  GenerationCall(const GenerationCall&) = delete;
  GenerationCall& operator=(const GenerationCall&) = delete;
  virtual ~GenerationCall() = default;

  /// What is to be sent now, if anything.
  virtual std::optional<HttpResponse> answer_to(const models::TextUpdate& update) = 0;

  models::TextRequest request{.needs_whole_prompt = true};
  /// Whether the client gets the text in parts.
  bool streams = false;
};

/// A request that names another model than the server's.
class UnknownModel : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

// These throw InvalidArgument for what a request gets wrong. `model` is the server's name for it.
std::unique_ptr<GenerationCall> read_generate_call(std::string_view body);
std::unique_ptr<GenerationCall> read_openai_call(std::string_view route, std::string_view body,
                                                 const std::string& model);

std::string openai_models_answer(const std::string& model);
/// `response`, with the form of OpenAI's errors if it is one.
HttpResponse in_openai_form(HttpResponse response);

}  // namespace shoal::detail
