#include "transform/signature_cache.h"

#include <algorithm>

#include "base/fail.h"
#include "transform/mapping.h"

namespace shoal::detail {

Signature::Signature(const FlatArguments& arguments)
    : structure_(arguments.structure),
      cpp_types_(*arguments.types),
      counts_(arguments.counts),
      types_(types_of(arguments.leaves)) {}

bool Signature::covers(const FlatArguments& arguments) const {
  return cpp_types_ == *arguments.types && structure_ == arguments.structure &&
         std::ranges::equal(types_, arguments.leaves, {}, {}, type_of);
}

std::string Signature::reason(const Signature* previous) const {
  if (previous == nullptr) return fmt::format("the first call, with ({})", to_string(types_));
  if (cpp_types_ != previous->cpp_types_) return "the arguments have other C++ types";
  if (structure_ != previous->structure_)
    return "the structure of the arguments, or a static value in them, changed";
  const auto [now, before] = std::ranges::mismatch(types_, previous->types_);
  return fmt::format("argument {} has {} where it had {}", argument_of(counts_, now - types_.begin()),
                     to_string(*now), to_string(*before));
}

}  // namespace shoal::detail
