#include "backend/cpu/scratch.h"

#include <utility>

#include "backend/cpu/pages.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "base/text.h"

namespace shoal::detail::cpu {
namespace {

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { release(); }

  std::byte* at_least(std::size_t bytes) {
    constexpr std::size_t kPage = 4096;
    if (bytes < size_) return block_;
    release();
    const std::size_t size = round_up(bytes + 1, kPage);
    block_ = pages_.take(size);
    if (block_ == nullptr)
      fail<OutOfMemory>("out of memory: a kernel asked for {} of scratch space. Use smaller arrays.",
                        format_bytes(bytes));
    size_ = size;
    return block_;
  }

 private:
  void release() { pages_.give_back(std::exchange(block_, nullptr), std::exchange(size_, 0)); }

  Pages pages_{std::nullopt};
  std::byte* block_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace

std::byte* thread_scratch(std::size_t bytes) {
  thread_local Scratch scratch;
  return scratch.at_least(bytes);
}

std::byte* team_scratch(std::size_t bytes) {
  thread_local Scratch scratch;
  return scratch.at_least(bytes);
}

}  // namespace shoal::detail::cpu
