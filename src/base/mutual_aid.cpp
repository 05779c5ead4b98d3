#include "base/mutual_aid.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <string>
#include <utility>

#include "shoal/error.h"

namespace shoal::detail {

thread_local MutualAid::Desk* MutualAid::own_desk_ = nullptr;

MutualAid::MutualAid(std::size_t members, WaitLimit limit)
    : desks_(members), at_work_(members), limit_(std::move(limit)) {
  for (Desk& desk : desks_) desk.aid = this;
}

void MutualAid::take_part(std::size_t member, Job work) {
  Desk* const outer = std::exchange(own_desk_, &desks_[member]);
  std::exception_ptr error;
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  own_desk_ = outer;
  --at_work_;
  changed_.notify();
  if (error) std::rethrow_exception(error);
  help();
}

bool MutualAid::is_at_hand() { return own_desk_ != nullptr; }

void MutualAid::invite(Job job, Job own) {
  Desk& desk = *std::exchange(own_desk_, nullptr);
  desk.job = &job;
  desk.aid->changed_.notify();
  own();
  desk.job = nullptr;
  desk.aid->changed_.wait([&] { return desk.helpers == 0; });
  own_desk_ = &desk;
}

void MutualAid::help() {
  const auto has_job = [](const Desk& desk) { return desk.job != nullptr; };
  const auto start = std::chrono::steady_clock::now();
  while (at_work_ > 0) {
    const Seconds left = limit_.timeout / 16 - (std::chrono::steady_clock::now() - start);
    if (left <= Seconds::zero()) return;
    try {
      changed_.wait([&] { return at_work_ == 0 || std::ranges::any_of(desks_, has_job); },
                    {left, limit_.cancellation}, [] { return std::string("a loop to join"); });
    } catch (const Error&) {
      return;
    }
    for (Desk& desk : desks_) {
      if (!has_job(desk)) continue;
      // The job is read only after signing in, and its owner stays until all have signed out.
      ++desk.helpers;
      if (const Job* const job = desk.job) {
        (*job)();
        // It has nothing left, so nobody should come for it again.
        desk.job = nullptr;
      }
      --desk.helpers;
      changed_.notify();
    }
  }
}

}  // namespace shoal::detail
