// Messages over MPI, which brings shared memory and InfiniBand. It is built once for each MPI, since their
// binary interfaces differ. It uses none of MPI's collectives, whose order of additions is their own.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

#include <mpi.h>

#include "base/fail.h"
#include "comm/transport.h"

namespace shoal::detail {
namespace {

/// MPI counts in `int`.
constexpr std::size_t kLongestPart = std::size_t{1} << 30;

constexpr std::chrono::milliseconds kBusyWait{2};
constexpr std::chrono::microseconds kNap{50};

class MpiTransport final : public Transport {
 public:
  MpiTransport(int rank, int size) {
    int started = 0;
    MPI_Initialized(&started);
    int threads = 0;
    require(started != 0 ? MPI_Query_thread(&threads)
                         : MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threads));
    // A program that has started MPI may call it while a thread of Shoal's does.
    if (threads < (started != 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED))
      fail("MPI was started for one thread at a time. Start it with MPI_THREAD_MULTIPLE.");
    int own_rank = 0;
    int own_size = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &own_size);
    if (own_rank != rank || own_size != size) {
      fail(
          "this process is rank {} of {} in MPI, but {} of {} in its job. Start it with this MPI's mpirun, "
          "or with srun --mpi=pmix.",
          own_rank, own_size, rank, size);
    }
    require(MPI_Comm_dup(MPI_COMM_WORLD, &world_));
    MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN);
    if (started == 0) on_exit(finalize, this);
  }

  std::unique_ptr<Message> send(int peer, int tag, std::span<const std::byte> bytes) override {
    return post(MPI_Isend, peer, tag, bytes);
  }
  std::unique_ptr<Message> receive(int peer, int tag, std::span<std::byte> bytes) override {
    return post(MPI_Irecv, peer, tag, bytes);
  }

 private:
  class Requests final : public Message {
   public:
    explicit Requests(MpiTransport& transport) : transport_(transport) {}
    /// MPI cannot take a message back for certain. So it gets no further call, in which it could still
    /// deliver one.
    ~Requests() override {
      const std::lock_guard lock(transport_.mutex_);
      if (!pending.empty()) transport_.is_broken_ = true;
    }

    void wait() override {
      // A blocking call could not be aborted, and would keep the other threads out.
      // A long wait, as for the next request of a checkpoint's writer, leaves the core to others.
      const auto busy_until = std::chrono::steady_clock::now() + kBusyWait;
      while (!aborted_ && !has_arrived()) {
        if (std::chrono::steady_clock::now() < busy_until) {
          std::this_thread::yield();
        } else {
          std::this_thread::sleep_for(kNap);
        }
      }
    }
    void abort() override { aborted_ = true; }

    std::vector<MPI_Request> pending;

   private:
    bool has_arrived() {
      const std::unique_lock lock = transport_.enter();
      for (int done = 1; !pending.empty(); pending.pop_back()) {
        require(MPI_Test(&pending.back(), &done, MPI_STATUS_IGNORE));
        if (done == 0) return false;
      }
      return true;
    }

    MpiTransport& transport_;
    std::atomic<bool> aborted_ = false;
  };

  static void require(int status) {
    if (status == MPI_SUCCESS) return;
    std::string text(MPI_MAX_ERROR_STRING, 0);
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    fail<Error>("MPI failed: {}.", text.substr(0, length));
  }

  /// MPI_Finalize waits for all ranks, which after a failure may never come.
  static void finalize(int status, void* self) {
    auto& transport = *static_cast<MpiTransport*>(self);
    const std::lock_guard lock(transport.mutex_);
    if (status == 0 && !std::exchange(transport.is_broken_, true)) MPI_Finalize();
  }

  std::unique_lock<std::mutex> enter() {
    std::unique_lock lock(mutex_);
    if (is_broken_) throw Error("MPI has been given up");
    return lock;
  }

  template <class Byte>
  std::unique_ptr<Message> post(auto begin, int peer, int tag, std::span<Byte> bytes) {
    auto message = std::make_unique<Requests>(*this);
    const std::unique_lock lock = enter();
    for (std::size_t first = 0; first < bytes.size(); first += kLongestPart) {
      const auto count = static_cast<int>(std::min(kLongestPart, bytes.size() - first));
      require(begin(&bytes[first], count, MPI_BYTE, peer, tag, world_, &message->pending.emplace_back()));
    }
    return message;
  }

  MPI_Comm world_{};
  std::mutex mutex_;
  bool is_broken_ = false;
};

}  // namespace

Transport* shoal_start_mpi(int rank, int size) {
  return std::make_unique<MpiTransport>(rank, size).release();
}

}  // namespace shoal::detail
