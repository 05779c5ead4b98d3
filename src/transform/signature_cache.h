#pragma once

#include <cstddef>
#include <deque>
#include <mutex>
#include <string>
#include <typeindex>
#include <vector>

#include "base/function_ref.h"
#include "graph/type.h"
#include "shoal/detail/flat.h"

namespace shoal::detail {

/// All that a compiled function is specialised for.
class Signature {
 public:
  explicit Signature(const FlatArguments& arguments);

  [[nodiscard]] bool covers(const FlatArguments& arguments) const;
  /// Why a call with this signature cannot use what was compiled for `previous`, which is null for the first.
  [[nodiscard]] std::string reason(const Signature* previous) const;

 private:
  std::string structure_;
  std::type_index cpp_types_;
  std::vector<std::size_t> counts_;
  Types types_;
};

/// Keeps what was compiled for each signature. Threads that need the same one share one compilation.
template <class Compiled>
class SignatureCache {
 public:
  /// The reference stays valid as long as the cache.
  const Compiled& get(const FlatArguments& arguments, FunctionRef<Compiled()> compile) {
    if (const Compiled* known = find(arguments)) return *known;
    const std::lock_guard compiling(compile_mutex_);
    if (const Compiled* known = find(arguments)) return *known;
    Compiled compiled = compile();
    const std::lock_guard lock(entries_mutex_);
    entries_.push_front({Signature(arguments), std::move(compiled)});
    return entries_.front().compiled;
  }

  [[nodiscard]] std::vector<std::string> reasons() const {
    const std::lock_guard lock(entries_mutex_);
    std::vector<std::string> reasons;
    const Signature* previous = nullptr;
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
      reasons.push_back(entry->signature.reason(previous));
      previous = &entry->signature;
    }
    return reasons;
  }

 private:
  struct Entry {
    Signature signature;
    Compiled compiled;
  };

  const Compiled* find(const FlatArguments& arguments) const {
    const std::lock_guard lock(entries_mutex_);
    for (const Entry& entry : entries_) {
      if (entry.signature.covers(arguments)) return &entry.compiled;
    }
    return nullptr;
  }

  std::mutex compile_mutex_;
  mutable std::mutex entries_mutex_;
  /// Newest first.
  std::deque<Entry> entries_;
};

}  // namespace shoal::detail
