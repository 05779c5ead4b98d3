#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/cuda/check.h"
#include "runtime/allocator.h"

namespace shoal::detail::cuda {

class Queue;

/// The first architecture with bf16 products.
inline constexpr int kAmpere = 80;

/// Gives the thread its CUDA context back when it ends. Every way into the plug-in that enters a card holds
/// one, since PyTorch and JAX count on the context of a thread that they share.
class RestoreContext {
 public:
  RestoreContext() { check_quietly(cuCtxGetCurrent(&callers_), "cuCtxGetCurrent"); }
  RestoreContext(const RestoreContext&) = delete;
  RestoreContext& operator=(const RestoreContext&) = delete;
  ~RestoreContext() { check_quietly(cuCtxSetCurrent(callers_), "cuCtxSetCurrent"); }

 private:
  CUcontext callers_ = nullptr;
};

/// One physical GPU, which one or more devices share. It takes no memory until it is first used, and lives as
/// long as the process.
class Card final : public MemorySource {
 public:
  /// `ordinal` is the driver's number for it.
  Card(int ordinal, const GpuOptions& options);
  ~Card() override;

  [[nodiscard]] const std::string& description() const { return description_; }
  /// 90 for compute capability 9.0.
  [[nodiscard]] int architecture() const { return architecture_; }
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }
  [[nodiscard]] std::size_t usable_bytes() const { return cap_ > 0 ? cap_ : total_; }
  [[nodiscard]] int ordinal() const { return ordinal_; }
  /// The same in every process that sees this card.
  [[nodiscard]] std::uint64_t identity() const { return identity_; }
  [[nodiscard]] bool allows_tf32() const { return allows_tf32_; }

  /// Makes this the calling thread's card, and gives that thread's queue on it. See `RestoreContext`.
  Queue& queue();

  std::byte* take(std::size_t size) override;
  void give_back(std::byte* block, std::size_t size) noexcept override;
  [[nodiscard]] std::string shortage() override;

  /// Makes all later work on the card wait for what `stream` has queued, whose memory is about to be freed.
  void outwait(CUstream stream) noexcept;

 private:
  class Leases;

  void start();
  void enter();

  CUdevice device_ = 0;
  std::string description_;
  int ordinal_, architecture_, multiprocessors_;
  std::uint64_t identity_;
  bool allows_tf32_;
  std::size_t total_ = 0, cap_ = 0;
  std::atomic<std::size_t> taken_ = 0;

  std::once_flag started_;
  CUcontext context_ = nullptr;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Queue>> queues_;
  /// Those whose threads have ended.
  std::vector<Queue*> idle_;
  CUevent abandoned_work_ = nullptr;
  std::atomic<std::uint64_t> abandonments_ = 0;
};

}  // namespace shoal::detail::cuda
