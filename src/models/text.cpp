#include <optional>

#include "shoal/pretrained.h"

namespace shoal::models {

std::int64_t continue_text(const LanguageModel& model, const TextRequest& request,
                           const std::function<void(const std::string&)>& take,
                           const std::vector<Device>& devices) {
  const data::Vocabulary& vocabulary = model.vocabulary;
  const std::optional<std::int32_t> end = vocabulary.end_of_text();
  // The first character by code point is the line end or the space, where the text has one.
  const std::vector<std::int32_t> prompt =
      request.prompt.empty() ? std::vector{end.value_or(0)} : vocabulary.encode(request.prompt, "the prompt");
  Generator generator(model.network, prompt, request.sampling, devices);
  std::vector<std::int32_t> held;
  std::int64_t count = 0;
  for (; count < request.length; ++count) {
    const std::int32_t token = generator.next();
    if (token == end) break;
    held.push_back(token);
    // A token may end within a character.
    const std::string text = vocabulary.decode(held);
    const bool is_whole = !text.ends_with("\uFFFD");
    if (is_whole) held.clear();
    take(is_whole ? text : "");
  }
  take(vocabulary.decode(held));
  return count;
}

}  // namespace shoal::models
