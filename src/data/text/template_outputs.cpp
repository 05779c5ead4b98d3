#include "data/text/template_outputs.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/fail.h"
#include "data/text/text_file.h"

namespace shoal::detail {
namespace {

bool mentions(std::string_view code, std::string_view word) {
  return code.find(word) != std::string_view::npos;
}

/// Where `wanted` first stands outside quotes and brackets, or npos.
std::size_t find_outside(std::string_view code, std::string_view wanted) {
  int depth = 0;
  char quote = 0;
  for (std::size_t at = 0; at < code.size(); ++at) {
    if (quote != 0) {
      if (code[at] == quote) quote = 0;
      if (code[at] == '\\') ++at;
    } else if (depth == 0 && code.substr(at).starts_with(wanted)) {
      return at;
    } else if (code[at] == '\'' || code[at] == '"') {
      quote = code[at];
    } else {
      depth += code[at] == '(' || code[at] == '[' ? 1 : code[at] == ')' || code[at] == ']' ? -1 : 0;
    }
  }
  return std::string_view::npos;
}

/// Nothing unless `code` is one quoted text.
std::optional<std::string> unquoted(std::string_view code) {
  if (!code.starts_with('\'') && !code.starts_with('"')) return std::nullopt;
  std::string text;
  for (std::size_t at = 1; at < code.size(); ++at) {
    if (code[at] == code.front()) return at + 1 == code.size() ? std::optional(text) : std::nullopt;
    const bool is_escaped = code[at] == '\\' && at + 1 < code.size();
    if (is_escaped && !mentions("n\\'\"", code.substr(++at, 1))) return std::nullopt;
    text += is_escaped && code[at] == 'n' ? '\n' : code[at];
  }
  return std::nullopt;
}

bool is_about_tools(std::string_view condition) {
  if (mentions(condition, "enable_thinking is defined")) return true;
  return (mentions(condition, "tool") || mentions(condition, "ipython")) && !mentions(condition, "if not ") &&
         !mentions(condition, "not message.tool_calls") && !mentions(condition, "tools is not defined") &&
         (!mentions(condition, "tools is none") || mentions(condition, "not tools is none"));
}

/// Whether it gives a fixed text where something is missing, as a default system message may be written.
bool has_fallback_text(std::string_view operand) {
  return std::ranges::any_of(std::array{"else '", "else \"", "default('", "default(\"", " or '", " or \""},
                             [&](std::string_view start) {
                               const std::size_t at = operand.find(start);
                               return at != std::string_view::npos &&
                                      !operand.substr(at + start.size()).starts_with(start.back());
                             });
}

class OutputCollector {
 public:
  explicit OutputCollector(std::map<std::string, std::string> given) : found_{{}, std::move(given)} {}

  void write_text(std::string_view text) {
    if (!text.empty() && is_reached()) found_.outputs.push_back({std::string(text)});
  }

  void write_expression(std::string_view code) {
    if (is_reached() && !code.starts_with("raise_exception")) found_.outputs.push_back(evaluated(code));
  }

  void run_statement(std::string_view code) {
    const std::string_view word = code.substr(0, code.find_first_of(" (\n"));
    if (word == "if" || word == "for") is_skipped_.push_back(false);
    if (is_skipped_.empty() && (word.starts_with("el") || word == "endif" || word == "endfor"))
      fail("the chat template has an \"{}\" that nothing opens. Download it again.", word);
    if (word == "if" || word == "for" || word == "elif") is_skipped_.back() = is_about_tools(code);
    if (word == "else") is_skipped_.back() = false;
    if (word == "endif" || word == "endfor") is_skipped_.pop_back();
    if (word == "set" && is_reached()) assign(code.substr(word.size()));
  }

  [[nodiscard]] TemplateOutputs result() && { return std::move(found_); }

 private:
  [[nodiscard]] bool is_reached() const { return std::ranges::count(is_skipped_, true) == 0; }

  void assign(std::string_view code) {
    const std::size_t equals = std::min(code.find('='), code.size() - 1);
    const std::string_view value = trim_front(code.substr(equals + 1));
    if (const std::optional<std::string> text = unquoted(value)) {
      if (!text->empty()) found_.texts[std::string(trim_back(trim_front(code.substr(0, equals))))] = *text;
    } else if (TemplateOutput output = evaluated(value);
               output.trims || output.text.find_first_not_of(kHole) != std::string::npos) {
      found_.outputs.push_back(std::move(output));
    }
  }

  [[nodiscard]] TemplateOutput evaluated(std::string_view code) const {
    TemplateOutput output;
    while (!code.empty()) {
      const std::size_t end = std::min({find_outside(code, "+"), find_outside(code, "~"), code.size()});
      const std::string operand(trim_back(trim_front(code.substr(0, end))));
      code.remove_prefix(std::min(end + 1, code.size()));
      if (const std::optional<std::string> text = unquoted(operand)) {
        output.text += *text;
      } else if (found_.texts.contains(operand) && !mentions(operand, "system")) {
        output.text += found_.texts.at(operand);
      } else if (operand.starts_with('\'') || operand.starts_with('"') || operand.starts_with("('") ||
                 operand.starts_with("(\"") || has_fallback_text(operand)) {
        // A text that is filtered or chosen is left as code, which no known template has.
        output.text += operand;
      } else {
        output.text += kHole;
        output.trims = output.trims || mentions(operand, "trim") || mentions(operand, ".strip()");
      }
    }
    return output;
  }

  TemplateOutputs found_;
  /// For each open `if` and `for`.
  std::vector<bool> is_skipped_;
};

}  // namespace

// White space goes as under Jinja's trim_blocks and lstrip_blocks, which `transformers` sets.
TemplateOutputs outputs_of_template(std::string_view source, std::map<std::string, std::string> given) {
  OutputCollector collector(std::move(given));
  if (source.ends_with('\n')) source.remove_suffix(1);
  while (!source.empty()) {
    const std::size_t open =
        std::min({source.find("{{"), source.find("{%"), source.find("{#"), source.size()});
    std::string_view text = source.substr(0, open);
    source.remove_prefix(open);
    const bool is_expression = source.starts_with("{{");
    const std::size_t line = text.find_last_not_of(" \t") + 1;
    if (source.size() > 2 && source[2] == '-') text = trim_back(text);
    if (!source.empty() && !is_expression && (line == 0 || text.substr(0, line).ends_with('\n')))
      text = text.substr(0, line);
    collector.write_text(text);
    if (source.empty()) break;

    const bool is_comment = source.starts_with("{#");
    source.remove_prefix(2);
    const std::size_t close =
        is_comment ? source.find("#}") : find_outside(source, is_expression ? "}}" : "%}");
    if (close == std::string_view::npos)
      fail("the chat template has a tag that does not end. Download it again.");
    std::string_view code = source.substr(0, close);
    source.remove_prefix(close + 2);
    if (!is_expression && source.starts_with('\n')) source.remove_prefix(1);
    if (code.starts_with('-')) code.remove_prefix(1);
    if (code.ends_with('-')) {
      code.remove_suffix(1);
      source = trim_front(source);
    }
    code = trim_back(trim_front(code));
    if (!is_comment) is_expression ? collector.write_expression(code) : collector.run_statement(code);
  }
  return std::move(collector).result();
}

}  // namespace shoal::detail
