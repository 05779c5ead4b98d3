#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "base/function_ref.h"

namespace shoal::detail {

/// A regular expression over UTF-8, as a tokenizer.json writes them. Copies are cheap.
class Pattern {
 public:
  /// Throws InvalidArgument, with `name`, if it does not compile.
  Pattern(std::string_view expression, std::string_view name);
  /// One that matches `text` itself.
  static Pattern literal(std::string_view text, std::string_view name);

  /// Cuts valid UTF-8 into matches and the stretches between them, and visits all in order. None is empty.
  void cut(std::string_view text, FunctionRef<void(std::string_view part, bool is_match)> visit) const;

 private:
  struct Code;
  std::shared_ptr<const Code> code_;
};

}  // namespace shoal::detail
