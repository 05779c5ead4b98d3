#pragma once

#include "backend/cuda/queue.h"
#include "base/worker.h"

namespace shoal::detail::cuda {

/// A card, or one of the devices that it is split into.
class GpuDevice final : public DeviceImpl {
 public:
  GpuDevice(const std::string& name, std::shared_ptr<Card> card, std::shared_ptr<const Backend> backend)
      : name_(name),
        card_(std::move(card)),
        backend_(std::move(backend)),
        allocator_(name, *card_, CachingAllocator::Reuse::lowest),
        worker_(name) {}

  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] std::string description() const override { return card_->description(); }
  [[nodiscard]] const Backend& backend() const override { return *backend_; }
  Buffer allocate(std::size_t bytes) override { return allocator_.allocate(bytes); }
  [[nodiscard]] DeviceMemory memory() const override {
    DeviceMemory own = allocator_.memory();
    own.of_card = static_cast<std::int64_t>(card_->usable_bytes());
    return own;
  }
  void limit_memory(std::size_t bytes) override { allocator_.limit(bytes); }
  [[nodiscard]] const std::vector<Worker*>& workers() const override { return workers_; }

  /// Libraries pick their algorithms by alignment, so a program's inputs must all have the same.
  [[nodiscard]] bool can_use(const DeviceImpl& owner, const std::byte* data) const override {
    return &owner.backend() == backend_.get() && static_cast<const GpuDevice&>(owner).card_ == card_ &&
           address_of(data) % kAlignment == 0;
  }

  void read(const std::byte* from, std::span<std::byte> to) override {
    const RestoreContext restore;
    card_->queue().read(from, to);
  }
  void write(std::span<const std::byte> from, std::byte* to) override {
    const RestoreContext restore;
    card_->queue().write(from, to);
  }
  void copy(const std::byte* from, std::byte* to, std::size_t bytes) override {
    const RestoreContext restore;
    card_->queue().copy(from, to, bytes);
    finish(default_limit());
  }
  void finish(const WaitLimit& limit) override {
    const RestoreContext restore;
    card_->queue().finish(limit);
  }

  [[nodiscard]] int ordinal() const override { return card_->ordinal(); }
  [[nodiscard]] std::uintptr_t stream() override {
    const RestoreContext restore;
    return std::bit_cast<std::uintptr_t>(card_->queue().stream());
  }
  void await_default_stream() noexcept override {
    const RestoreContext restore;
    card_->outwait(nullptr);
  }

  [[nodiscard]] Card& card() const { return *card_; }

 private:
  std::string name_;
  std::shared_ptr<Card> card_;
  std::shared_ptr<const Backend> backend_;
  CachingAllocator allocator_;
  Worker worker_;
  std::vector<Worker*> workers_{&worker_};
};

/// The calling thread's queue on the card of a run.
inline Queue& queue_of(const RunContext& context) {
  return static_cast<GpuDevice&>(*context.device).card().queue();
}

}  // namespace shoal::detail::cuda
