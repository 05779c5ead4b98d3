#pragma once

// What a chat template in Jinja's language can write, read without running it.

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::detail {

/// Stands in an output for anything that is not fixed, such as a message's role or content.
inline constexpr char kHole = '\1';

struct TemplateOutput {
  std::string text;
  /// Whether it takes the white space off a message.
  bool trims = false;
};

struct TemplateOutputs {
  /// In the template's order. Those that only tools or an option bring about are left out.
  std::vector<TemplateOutput> outputs;
  /// The variables that are set to a fixed text.
  std::map<std::string, std::string> texts;
};

/// `given` are the template's variables whose texts are known. Throws InvalidArgument for an unclosed tag.
TemplateOutputs outputs_of_template(std::string_view source, std::map<std::string, std::string> given);

}  // namespace shoal::detail
