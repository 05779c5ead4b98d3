#include "backend/cpu/registry.h"

#include <array>
#include <map>
#include <new>
#include <vector>

#include "base/numeric.h"
#include "base/text.h"

namespace shoal::detail::cpu {
namespace {

std::map<std::string_view, KernelEntry>& entries() {
  // Never destroyed: static objects may use arrays during exit.
  static auto& instance = *std::make_unique<std::map<std::string_view, KernelEntry>>().release();
  return instance;
}

struct alignas(kAlignment) CacheLine {
  std::array<std::byte, kAlignment> bytes;
};

}  // namespace

Registration::Registration(const KernelEntry& entry) { entries().emplace(entry.op, entry); }

const KernelEntry* find_kernel(std::string_view op) {
  const auto found = entries().find(op);
  return found == entries().end() ? nullptr : &found->second;
}

std::byte* thread_scratch(std::size_t bytes) {
  thread_local std::vector<CacheLine> lines;
  const std::size_t needed = bytes / kAlignment + 1;
  if (lines.size() < needed) {
    lines = {};
    try {
      lines.resize(needed);
    } catch (const std::bad_alloc&) {
      fail<OutOfMemory>("out of memory: a kernel asked for {} of scratch space. Use smaller arrays.",
                        format_bytes(bytes));
    }
  }
  return lines.front().bytes.data();
}

}  // namespace shoal::detail::cpu
