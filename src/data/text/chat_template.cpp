#include "data/text/chat_template.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "data/text/template_outputs.h"
#include "data/text/text_file.h"
#include "io/csv.h"

namespace shoal::detail {
namespace {

using data::Message;
using SystemPlace = ChatTemplate::SystemPlace;

constexpr std::string_view kImStart = "<|im_start|>";
constexpr std::string_view kHeaderStart = "<|start_header_id|>";

[[noreturn]] void refuse_template(std::string text) {
  std::erase(text, kHole);
  fail(
      "the model's chat template is not ChatML, Llama 3's or Mistral's{}. Write the chats out as \"prompt\" "
      "and "
      "\"completion\", or use a model with one of those.",
      text.empty() ? "" : ": it writes " + quote(text));
}

bool has_part(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// Whether `text` is made of `parts` alone.
bool consists_of(std::string_view text, const std::vector<std::string>& parts) {
  while (!text.empty()) {
    std::size_t longest = 0;
    for (const std::string& part : parts)
      longest = std::max(longest, text.starts_with(part) ? part.size() : 0);
    if (longest == 0) return false;
    text.remove_prefix(longest);
  }
  return true;
}

/// ChatML and Llama 3 write each message as `open`, its role, `close`, its content, `end` and `gap`.
struct Headers {
  std::string open, close, end, gap;
};

ChatTemplate with_headers(const TemplateOutputs& found, const Headers& marks, const std::string& begin) {
  const auto turn = [&](const char* role) {
    return ChatTemplate::Turn{marks.open + role + marks.close, marks.end + marks.gap,
                              std::ranges::any_of(found.outputs, &TemplateOutput::trims)};
  };
  ChatTemplate chat{"", turn("system"), turn("user"), turn("assistant"), marks.end};
  for (const auto& [variable, text] : found.texts) {
    if (has_part(variable, "system")) chat.default_system = text;
  }
  const std::vector<std::string> parts{marks.open, marks.close, marks.end,   marks.gap, begin,
                                       "system",   "user",      "assistant", {kHole}};
  std::string all;
  for (const auto& [text, trims] : found.outputs) {
    all += text;
    if (!begin.empty() && begin != marks.open && text.starts_with(begin)) chat.start = begin;
    if (consists_of(text, parts) && !text.starts_with(chat.system.before + marks.end)) continue;
    const std::size_t end = text.find(marks.end);
    if (text == fmt::format("{0}{1}\n<think>\n{1}\n</think>\n\n{1}", kImStart, kHole)) {
      chat.reasons = true;
    } else if (!has_part(text, {&kHole, 1}) &&
               (text.starts_with("Cutting Knowledge Date") || text.starts_with("Today Date"))) {
      chat.system_preamble += text;
      chat.default_system = chat.default_system.value_or("");
    } else if (!has_part(text, {&kHole, 1}) && text.starts_with(chat.system.before) &&
               end != std::string::npos && consists_of(text.substr(end), parts) && !chat.default_system) {
      chat.default_system = text.substr(chat.system.before.size(), end - chat.system.before.size());
    } else {
      refuse_template(text);
    }
  }
  if (!has_part(all, chat.user.after) || !has_part(all, chat.assistant.before)) refuse_template("");
  return chat;
}

/// Mistral's releases differ in their spaces, and in where the system message goes.
ChatTemplate with_instructions(const TemplateOutputs& found, std::string_view source,
                               const std::string& begin, const std::string& end) {
  ChatTemplate chat{.end_of_turn = end, .system_place = SystemPlace::nowhere};
  const std::string with_system = fmt::format("{0}\n\n{0}", kHole);
  for (const auto& [text, trims] : found.outputs) {
    const std::size_t first = text.find(kHole);
    if (first == std::string::npos) {
      if (text != begin && !text.empty()) refuse_template(text);
      chat.start += text;
      continue;
    }
    const std::size_t last = text.rfind(kHole);
    const ChatTemplate::Turn turn{text.substr(0, first), text.substr(last + 1), trims};
    const std::string inner = text.substr(first, last + 1 - first);
    if (trim_back(trim_front(turn.before)) == "[INST]" && trim_front(turn.after) == "[/INST]" &&
        (first == last || inner == with_system)) {
      chat.user = turn;
      if (first != last)
        chat.system_place = has_part(source, "loop.last and system") ? SystemPlace::last_question
                                                                     : SystemPlace::first_question;
    } else if (trim_front(turn.before).empty() && trim_back(turn.after) == end && first == last) {
      chat.assistant = turn;
    } else {
      refuse_template(text);
    }
  }
  const auto is_default = [](const auto& entry) { return has_part(entry.first, "system"); };
  if (chat.user.before.empty() || chat.assistant.after.empty() ||
      std::ranges::any_of(found.texts, is_default))
    refuse_template("");
  return chat;
}

/// For a template without a turn for the system message.
void fold_in_system(std::vector<Message>& messages, SystemPlace place, std::string_view name) {
  const bool has_system = messages.front().role == "system";
  if (has_system && (place == SystemPlace::nowhere || messages.size() == 1))
    fail("{}: the model's template has no place for this system message. Put it into the user's first.",
         name);
  const std::string system = messages.front().content;
  if (has_system) messages.erase(messages.begin());
  for (std::size_t i = 0; i < messages.size(); ++i) {
    if (messages[i].role != (i % 2 == 0 ? "user" : "assistant"))
      fail("{}: the model's template needs the user and the assistant to take turns. Join their messages.",
           name);
  }
  if (has_system)
    messages[place == SystemPlace::first_question ? 0 : (messages.size() - 1) / 2 * 2].content.insert(
        0, system + "\n\n");
}

std::string_view without_line_ends(std::string_view text, bool at_end_too) {
  text.remove_prefix(std::min(text.find_first_not_of('\n'), text.size()));
  return at_end_too ? text.substr(0, text.find_last_not_of('\n') + 1) : text;
}

/// See `ChatTemplate::reasons`.
std::string with_reasoning(std::string_view content, bool follows_last_question, bool is_last) {
  constexpr std::string_view kOpen = "<think>";
  constexpr std::string_view kClose = "</think>";
  std::string_view reasoning;
  if (has_part(content, kClose)) {
    reasoning = content.substr(0, content.find(kClose));
    if (has_part(reasoning, kOpen)) reasoning.remove_prefix(reasoning.rfind(kOpen) + kOpen.size());
    reasoning = without_line_ends(reasoning, /*at_end_too=*/true);
    content = without_line_ends(content.substr(content.rfind(kClose) + kClose.size()), /*at_end_too=*/false);
  }
  if (!follows_last_question || (!is_last && reasoning.empty())) return std::string(content);
  return fmt::format("{}\n{}\n{}\n\n{}", kOpen, reasoning, kClose,
                     without_line_ends(content, /*at_end_too=*/false));
}

std::string content_of(const nlohmann::json& content, std::string_view place) {
  if (content.is_string()) return content;
  std::string text;
  for (nlohmann::json part : content.is_array() ? content : nlohmann::json::array({nullptr})) {
    if (!part.is_object() || part["type"] != "text" || !part["text"].is_string())
      fail("{} has no text as its \"content\". Give each message a string.", place);
    text += (text.empty() ? "" : "\n") + part["text"].get<std::string>();
  }
  return text;
}

}  // namespace

ChatTemplate ChatTemplate::recognise(std::string_view source, const std::string& begin,
                                     const std::string& end) {
  constexpr std::size_t kLongest = std::size_t{64} << 10;
  if (source.size() > kLongest) refuse_template("");
  check_utf8(source, "the chat template");
  const TemplateOutputs found = outputs_of_template(source, {{"bos_token", begin}, {"eos_token", end}});
  const auto writes = [&](std::string_view part) {
    return std::ranges::any_of(found.outputs,
                               [&](const TemplateOutput& output) { return has_part(output.text, part); });
  };
  if (writes(kImStart))
    return with_headers(found, {std::string(kImStart), "\n", writes("<|im_end|>") ? "<|im_end|>" : end, "\n"},
                        begin);
  if (writes(kHeaderStart))
    return with_headers(found, {std::string(kHeaderStart), "<|end_header_id|>\n\n", "<|eot_id|>", ""}, begin);
  return with_instructions(found, source, begin, end);
}

RenderedChat ChatTemplate::render(std::vector<Message> messages, bool asks_for_answer,
                                  std::string_view name) const {
  if (messages.empty()) fail("{}: there is no message. Give at least one.", name);
  if (default_system && messages.front().role != "system")
    messages.insert(messages.begin(), {"system", *default_system});
  if (system_place != SystemPlace::own_turn) fold_in_system(messages, system_place, name);
  std::size_t last_question = messages.size();
  for (std::size_t i = 0; i < messages.size(); ++i)
    last_question = messages[i].role == "user" ? i : last_question;

  RenderedChat chat{start};
  // Without a header of its own, an answer begins right after the question, with its space.
  const bool answers_have_header = system_place == SystemPlace::own_turn;
  for (std::size_t i = 0; i < messages.size(); ++i) {
    auto& [role, content] = messages[i];
    const bool is_answer = role == "assistant";
    if (!is_answer && role != "user" && role != "system")
      fail("{}: a message has the role {}. Use system, user and assistant.", name, quote(role));
    const Turn& turn = is_answer ? assistant : role == "user" ? user : system;
    if (is_answer && reasons) content = with_reasoning(content, i > last_question, i + 1 == messages.size());
    const std::size_t turn_start = chat.text.size();
    chat.text += turn.before + (i == 0 && role == "system" ? system_preamble : "");
    const std::size_t content_start = chat.text.size();
    chat.text += turn.trims ? trim_back(trim_front(content)) : content;
    if (chat.text.size() > content_start) chat.typed.push_back({content_start, chat.text.size()});
    if (is_answer)
      chat.answers.push_back(
          {answers_have_header ? content_start : turn_start, chat.text.size() + end_of_turn.size()});
    chat.text += turn.after;
  }
  if (asks_for_answer && answers_have_header) chat.text += assistant.before;
  return chat;
}

std::string chatml_source(const std::string& begin, const std::string& end) {
  const auto quoted = [](const std::string& text) { return nlohmann::json(text).dump(); };
  return (begin.empty() ? "" : "{{ " + quoted(begin) + " }}") +
         R"({% for message in messages %}{{ "<|im_start|>" + message.role + "\n" + message.content + )" +
         quoted(end) +
         R"( + "\n" }}{% endfor %}{% if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %})";
}

std::vector<Message> parse_messages(const nlohmann::json& list, std::string_view name) {
  constexpr std::size_t kMostMessages = 2000;
  if (!list.is_array() || list.empty() || list.size() > kMostMessages)
    fail(R"({}: the messages are no list of 1 to {}. Write them as [{{"role": "user", "content": "..."}}].)",
         name, kMostMessages);
  std::vector<Message> messages;
  for (nlohmann::json entry : list) {
    const std::string place = fmt::format("{}: message {}", name, messages.size() + 1);
    if (!entry.is_object() || !entry["role"].is_string())
      fail(R"({} has no "role". Write it as {{"role": "user", "content": "..."}}.)", place);
    for (const char* key : {"tool_calls", "function_call", "reasoning_content", "weight"}) {
      if (!entry[key].empty() && entry[key] != 1 && entry[key] != nlohmann::json(""))
        fail("{} has \"{}\", which Shoal's chats lack. Leave it out.", place, key);
    }
    messages.push_back({entry["role"] == "developer" ? "system" : entry["role"].get<std::string>(),
                        content_of(entry["content"], place)});
  }
  return messages;
}

}  // namespace shoal::detail
