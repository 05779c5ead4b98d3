#include "backend/cuda/card.h"

#include <algorithm>
#include <array>

#include "backend/cuda/queue.h"
#include "base/fail.h"
#include "base/text.h"

namespace shoal::detail::cuda {
namespace {

int attribute(CUdevice_attribute which, CUdevice device) {
  int value = 0;
  check(cuDeviceGetAttribute(&value, which, device), "cuDeviceGetAttribute");
  return value;
}

struct Started {
  CUdevice device;
  CUcontext context;
};

/// Without it, copies between two cards pass through the host.
void allow_access(const Started& reader, const Started& owner) {
  int possible = 0;
  check(cuDeviceCanAccessPeer(&possible, reader.device, owner.device), "cuDeviceCanAccessPeer");
  if (possible == 0) return;
  check(cuCtxSetCurrent(reader.context), "cuCtxSetCurrent");
  const CUresult result = cuCtxEnablePeerAccess(owner.context, 0);
  if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED && result != CUDA_ERROR_TOO_MANY_PEERS)
    check(result, "cuCtxEnablePeerAccess");
}

}  // namespace

/// A thread's queues. They go back to their cards when it ends.
class Card::Leases {
 public:
  struct Lease {
    Card* card;
    Queue* queue;
    /// How many of the card's abandonments the queue has waited for.
    std::uint64_t outwaited;
  };

  Leases() = default;
  Leases(const Leases&) = delete;
  Leases& operator=(const Leases&) = delete;
  ~Leases() {
    for (const Lease& lease : leases_) {
      const std::lock_guard lock(lease.card->mutex_);
      lease.card->idle_.push_back(lease.queue);
    }
    own = nullptr;
    ended = true;
  }

  static Lease& on(Card& card) {
    if (own == nullptr) own = make();
    const auto found = std::ranges::find(own->leases_, &card, &Lease::card);
    if (found != own->leases_.end()) return *found;
    const std::lock_guard lock(card.mutex_);
    if (card.idle_.empty())
      card.idle_.push_back(card.queues_.emplace_back(std::make_unique<Queue>(card)).get());
    own->leases_.push_back({&card, card.idle_.back(), 0});
    card.idle_.pop_back();
    return own->leases_.back();
  }

 private:
  static Leases* make() {
    // Static objects may use arrays during exit, after the main thread's own objects are gone.
    if (ended) return std::make_unique<Leases>().release();
    thread_local Leases leases;
    return &leases;
  }

  static inline thread_local Leases* own = nullptr;
  static inline thread_local bool ended = false;
  std::vector<Lease> leases_;
};

Card::Card(int ordinal, const GpuOptions& options) : ordinal_(ordinal), allows_tf32_(options.tf32) {
  check(cuDeviceGet(&device_, ordinal), "cuDeviceGet");
  std::array<char, 256> name{};
  check(cuDeviceGetName(name.data(), name.size(), device_), "cuDeviceGetName");
  std::size_t total = 0;
  check(cuDeviceTotalMem(&total, device_), "cuDeviceTotalMem");
  CUuuid uuid{};
  check(cuDeviceGetUuid(&uuid, device_), "cuDeviceGetUuid");
  identity_ = std::hash<std::string_view>()({uuid.bytes, sizeof(uuid.bytes)});
  architecture_ = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device_) +
                  attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device_);
  multiprocessors_ = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device_);
  total_ = total;
  cap_ = static_cast<std::size_t>(static_cast<double>(total) * options.memory_fraction);
  description_ = fmt::format("{}, {}, compute capability {}.{}{}", name.data(), format_bytes(total),
                             architecture_ / 10, architecture_ % 10, allows_tf32_ ? ", TF32" : "");
}

Card::~Card() = default;

void Card::start() {
  static std::mutex mutex;
  static std::vector<Started> others;
  const std::lock_guard lock(mutex);
  // The primary context is the one that CUDA's libraries use, and PyTorch and JAX in the same process.
  check(cuDevicePrimaryCtxRetain(&context_, device_), "cuDevicePrimaryCtxRetain");
  const Started own{device_, context_};
  for (const Started& other : others) {
    allow_access(own, other);
    allow_access(other, own);
  }
  check(cuCtxSetCurrent(context_), "cuCtxSetCurrent");
  check(cuEventCreate(&abandoned_work_, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
  others.push_back(own);
}

void Card::enter() {
  std::call_once(started_, [&] { start(); });
  check(cuCtxSetCurrent(context_), "cuCtxSetCurrent");
}

Queue& Card::queue() {
  enter();
  Leases::Lease& lease = Leases::on(*this);
  if (lease.outwaited != abandonments_ && !lease.queue->is_recording()) {
    const std::lock_guard lock(mutex_);
    check(cuStreamWaitEvent(lease.queue->stream(), abandoned_work_, 0), "cuStreamWaitEvent");
    lease.outwaited = abandonments_;
  }
  return *lease.queue;
}

void Card::outwait(CUstream stream) noexcept {
  const std::lock_guard lock(mutex_);
  check_quietly(cuCtxSetCurrent(context_), "cuCtxSetCurrent");
  // The event takes in what it stood for before.
  check_quietly(cuStreamWaitEvent(stream, abandoned_work_, 0), "cuStreamWaitEvent");
  check_quietly(cuEventRecord(abandoned_work_, stream), "cuEventRecord");
  ++abandonments_;
}

std::byte* Card::take(std::size_t size) {
  const RestoreContext restore;
  enter();
  CUdeviceptr block = 0;
  const bool within_cap = (taken_ += size) <= cap_ || cap_ == 0;
  const CUresult result = within_cap ? cuMemAlloc(&block, size) : CUDA_ERROR_OUT_OF_MEMORY;
  if (result != CUDA_SUCCESS) taken_ -= size;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  check(result, "cuMemAlloc");
  return pointer_to(block);
}

void Card::give_back(std::byte* block, std::size_t size) noexcept {
  const RestoreContext restore;
  check_quietly(cuCtxSetCurrent(context_), "cuCtxSetCurrent");
  check_quietly(cuMemFree(address_of(block)), "cuMemFree");
  taken_ -= size;
}

std::string Card::shortage() {
  const RestoreContext restore;
  enter();
  std::size_t free = 0;
  std::size_t total = 0;
  check(cuMemGetInfo(&free, &total), "cuMemGetInfo");
  const std::string cap =
      cap_ == 0 ? "" : fmt::format(", and this process's limit is {}", format_bytes(cap_));
  return fmt::format("; the card has {} free of {}{}", format_bytes(free), format_bytes(total), cap);
}

}  // namespace shoal::detail::cuda
