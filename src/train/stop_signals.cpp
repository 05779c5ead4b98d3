#include <array>
#include <atomic>
#include <csignal>

#include "base/fail.h"
#include "shoal/trainer.h"

namespace shoal {
namespace {

constexpr std::array kSignals{SIGINT, SIGTERM};

/// All that the handler touches. It outlives each StopSignals, since a handler may still be running on
/// another thread when one ends.
struct Receiver {
  std::atomic<bool> in_use = false;
  std::atomic<int> received = 0;
  CancellationToken token;
};

Receiver& receiver() {
  static Receiver instance;
  return instance;
}

void handle(int signal) {
  receiver().received = signal;
  receiver().token.cancel();
}

}  // namespace

struct StopSignals::State {
  std::array<struct sigaction, kSignals.size()> previous{};
  CancellationToken token;
};

StopSignals::StopSignals() : state_(std::make_unique<State>()) {
  if (receiver().in_use.exchange(true))
    detail::fail("StopSignals: another one is alive. Share its token instead.");
  receiver().received = 0;
  receiver().token = state_->token;
  struct sigaction action{};
  action.sa_handler = handle;
  action.sa_flags = SA_RESTART;
  for (std::size_t i = 0; i < kSignals.size(); ++i) ::sigaction(kSignals[i], &action, &state_->previous[i]);
}

StopSignals::~StopSignals() {
  for (std::size_t i = 0; i < kSignals.size(); ++i) ::sigaction(kSignals[i], &state_->previous[i], nullptr);
  receiver().in_use = false;
}

const CancellationToken& StopSignals::token() const { return state_->token; }

int StopSignals::received() const { return state_->token.cancelled() ? receiver().received.load() : 0; }

}  // namespace shoal
