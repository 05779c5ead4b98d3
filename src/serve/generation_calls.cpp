#include "serve/generation_calls.h"

#include <chrono>
#include <limits>
#include <map>
#include <random>

#include "data/text/chat_template.h"
#include "serve/json_values.h"

namespace shoal::detail {
namespace {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;
using End = models::TextUpdate::End;

/// Tokenizing holds up the other texts, so it is bounded before the context is.
constexpr std::size_t kLongestRequest = std::size_t{1} << 20;
constexpr std::int64_t kMostTokens = 100'000;
constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();

Json parse_request(std::string_view body, std::string_view remedy) {
  if (body.size() > kLongestRequest)
    fail("a request for text may have {} bytes. Shorten the prompt.", kLongestRequest);
  return parse_object(body, "the request", remedy);
}

std::int64_t whole_number(const Json& value, const std::string& name, std::int64_t most) {
  if (!value.is_number_unsigned() || std::cmp_greater(value.get<std::uint64_t>(), most))
    fail("\"{}\" is {}. Use a whole number from 0 to {}.", name, kind_of(value), most);
  return value;
}

double number(const Json& value, const std::string& name) {
  if (!value.is_number()) fail("\"{}\" is {}. Use a number.", name, kind_of(value));
  return value;
}

std::string text(const Json& value, const std::string& name) {
  if (!value.is_string()) fail("\"{}\" is {}. Send a text.", name, kind_of(value));
  return value;
}

bool flag(const Json& value, const std::string& name) {
  if (!value.is_boolean()) fail("\"{}\" is {}. Use true or false.", name, kind_of(value));
  return value;
}

std::vector<std::string> stops(const Json& value) {
  constexpr std::size_t kMostStops = 16;
  constexpr std::size_t kLongestStop = 1000;
  std::vector<std::string> all;
  for (const Json& entry : value.is_array() ? value : Json::array({value})) {
    all.push_back(text(entry, "stop"));
    if (all.size() > kMostStops || all.back().size() > kLongestStop)
      fail("\"stop\" is too long. Send up to {} texts of up to {} bytes.", kMostStops, kLongestStop);
  }
  return all;
}

/// The fields that all three routes have. False for any other.
bool read_sampling(const std::string& name, const Json& value, models::TextRequest& request) {
  if (name == "temperature") {
    request.temperature = number(value, name);
  } else if (name == "top_p") {
    request.top_p = number(value, name);
  } else if (name == "top_k") {
    request.top_k = whole_number(value, name, kLargest);
  } else if (name == "repetition_penalty") {
    request.repetition_penalty = number(value, name);
  } else if (name == "presence_penalty") {
    request.presence_penalty = number(value, name);
  } else if (name == "frequency_penalty") {
    request.frequency_penalty = number(value, name);
  } else if (name == "seed") {
    request.seed =
        value.is_number_integer() ? value.get<std::uint64_t>() : whole_number(value, name, kLargest);
  } else if (name == "stop") {
    request.stop = stops(value);
  } else {
    return false;
  }
  return true;
}

class GenerateCall final : public GenerationCall {
 public:
  explicit GenerateCall(std::string_view body) {
    const Json message = parse_request(body, R"(Send {"prompt": "TEXT", "length": 100}.)");
    for (const auto& [name, value] : message.items()) {
      if (name == "prompt") {
        request.prompt = text(value, name);
      } else if (name == "length") {
        request.length = whole_number(value, name, kMostTokens);
      } else if (!read_sampling(name, value, request)) {
        fail("the request has a field {}. Use prompt, length, temperature, top_k, top_p, stop and seed.",
             quote(name));
      }
    }
  }

  std::optional<HttpResponse> answer_to(const models::TextUpdate& update) override {
    text_ += update.text;
    if (update.end == End::not_yet) return std::nullopt;
    return HttpResponse{.body = text_of({{"text", text_}, {"tokens", update.new_tokens}}) + '\n'};
  }

 private:
  std::string text_;
};

std::int64_t unix_time() {
  return std::chrono::duration_cast<std::chrono::seconds>(std::chrono::system_clock::now().time_since_epoch())
      .count();
}

std::uint64_t random_word() {
  std::random_device device;
  return std::uniform_int_distribution<std::uint64_t>()(device);
}

/// Whether a field that Shoal lacks asks for nothing, or only for records that OpenAI keeps.
bool changes_nothing(const std::string& name, const Json& value) {
  const std::map<std::string, Json> usual{{"n", 1},
                                          {"best_of", 1},
                                          {"logprobs", false},
                                          {"echo", false},
                                          {"top_logprobs", 0},
                                          {"tool_choice", "none"},
                                          {"store", false},
                                          {"response_format", {{"type", "text"}}}};
  return value.empty() || (usual.contains(name) && usual.at(name) == value) ||
         (name == "tool_choice" && value == "auto") || name == "parallel_tool_calls" || name == "user" ||
         name == "metadata";
}

class OpenAiCall final : public GenerationCall {
 public:
  OpenAiCall(bool is_chat, std::string_view body, std::string model)
      : is_chat_(is_chat), model_(std::move(model)) {
    const char* const input = is_chat ? "messages" : "prompt";
    const Json message =
        parse_request(body, fmt::format(R"(Send {{"model": "{}", "{}": ...}}.)", model_, input));
    if (message.value(input, Json()).is_null()) fail("the request has no \"{}\". Add that.", input);
    constexpr std::int64_t kUsualCompletion = 16;
    request.length = is_chat ? kMostTokens : kUsualCompletion;
    request.ends_with_context = true;
    request.seed = random_word();
    for (const auto& [name, value] : message.items()) {
      if (!value.is_null() && !read_sampling(name, value, request)) read_field(name, value);
    }
  }

  std::optional<HttpResponse> answer_to(const models::TextUpdate& update) override {
    const bool is_last = update.end != End::not_yet;
    const OrderedJson usage{{"prompt_tokens", update.prompt_tokens},
                            {"completion_tokens", update.new_tokens},
                            {"total_tokens", update.prompt_tokens + update.new_tokens}};
    if (!streams) {
      text_ += update.text;
      if (!is_last) return std::nullopt;
      OrderedJson answer = envelope({choice(text_, update.end)});
      answer["usage"] = usage;
      return HttpResponse{.body = text_of(answer) + '\n'};
    }
    std::string events;
    const auto add_event = [&](const OrderedJson& event) { events += "data: " + text_of(event) + "\n\n"; };
    if (!update.text.empty() || !has_begun_) add_event(envelope({choice(update.text, End::not_yet)}));
    has_begun_ = true;
    if (is_last) add_event(envelope({choice("", update.end)}));
    if (is_last && streams_usage_) {
      OrderedJson last = envelope({});
      last["usage"] = usage;
      add_event(last);
    }
    if (is_last) events += "data: [DONE]\n\n";
    if (events.empty()) return std::nullopt;
    return HttpResponse{.body = events, .content_type = "text/event-stream", .continues = !is_last};
  }

 private:
  void read_field(const std::string& name, const Json& value) {
    if (name == "model") {
      if (value != Json(model_))
        fail<UnknownModel>("\"model\" is {}. This server has only {}.", kind_of(value), quote(model_));
    } else if (name == "messages" && is_chat_) {
      request.messages = parse_messages(value, "the request");
    } else if (name == "prompt" && !is_chat_) {
      request.prompt = text(value.is_array() && value.size() == 1 ? value.front() : value, name);
    } else if (name == "max_tokens" || name == "max_completion_tokens") {
      request.length = whole_number(value, name, kLargest);
    } else if (name == "stream") {
      streams = flag(value, name);
    } else if (name == "stream_options" && value.is_object()) {
      streams_usage_ = value.value("include_usage", Json()) == true;
    } else if (!changes_nothing(name, value)) {
      fail("{} is {}, which this server cannot honour. Leave it out.", quote(name), kind_of(value));
    }
    request.length = std::min(request.length, kMostTokens);
  }

  [[nodiscard]] OrderedJson choice(const std::string& content, End end) const {
    OrderedJson entry{{"index", 0}};
    if (!is_chat_) {
      entry["text"] = content;
    } else if (!streams || !has_begun_) {
      entry[streams ? "delta" : "message"] = {{"role", "assistant"}, {"content", content}};
    } else {
      entry["delta"] = end == End::not_yet ? OrderedJson{{"content", content}} : OrderedJson::object();
    }
    entry["logprobs"] = nullptr;
    entry["finish_reason"] =
        end == End::not_yet ? OrderedJson() : OrderedJson(end == End::stop ? "stop" : "length");
    return entry;
  }

  [[nodiscard]] OrderedJson envelope(const std::vector<OrderedJson>& choices) const {
    return {{"id", fmt::format("{}-{:016x}", is_chat_ ? "chatcmpl" : "cmpl", id_)},
            {"object", !is_chat_ ? "text_completion"
                       : streams ? "chat.completion.chunk"
                                 : "chat.completion"},
            {"created", created_},
            {"model", model_},
            {"choices", choices}};
  }

  bool is_chat_, streams_usage_ = false, has_begun_ = false;
  std::string model_, text_;
  std::uint64_t id_ = random_word();
  std::int64_t created_ = unix_time();
};

}  // namespace

std::unique_ptr<GenerationCall> read_generate_call(std::string_view body) {
  return std::make_unique<GenerateCall>(body);
}

std::unique_ptr<GenerationCall> read_openai_call(std::string_view route, std::string_view body,
                                                 const std::string& model) {
  return std::make_unique<OpenAiCall>(route == kChatRoute, body, model);
}

std::string openai_models_answer(const std::string& model) {
  static const std::int64_t kStart = unix_time();
  const OrderedJson entry{{"id", model}, {"object", "model"}, {"created", kStart}, {"owned_by", "shoal"}};
  return text_of({{"object", "list"}, {"data", OrderedJson::array({entry})}}) + '\n';
}

HttpResponse in_openai_form(HttpResponse response) {
  if (response.status == HttpStatus::ok) return response;
  const OrderedJson error{
      {"message", OrderedJson::parse(response.body).at("error")},
      {"type", response.status < HttpStatus::failed ? "invalid_request_error" : "server_error"},
      {"param", nullptr},
      {"code", nullptr}};
  response.body = text_of({{"error", error}}) + '\n';
  return response;
}

}  // namespace shoal::detail
