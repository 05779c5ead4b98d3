#include "backend/cpu/registry.h"

#include <map>
#include <memory>

namespace shoal::detail::cpu {
namespace {

std::map<std::string_view, KernelEntry>& entries() {
  // Never destroyed: static objects may use arrays during exit.
  static auto& instance = *std::make_unique<std::map<std::string_view, KernelEntry>>().release();
  return instance;
}

}  // namespace

Registration::Registration(const KernelEntry& entry) { entries().emplace(entry.op, entry); }

const KernelEntry* find_kernel(std::string_view op) {
  const auto found = entries().find(op);
  return found == entries().end() ? nullptr : &found->second;
}

}  // namespace shoal::detail::cpu
