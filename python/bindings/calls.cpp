#include "calls.h"

#include <atomic>
#include <cmath>
#include <csignal>
#include <exception>
#include <thread>
#include <vector>

#include <pthread.h>
#include <unistd.h>

namespace shoal::python {
namespace {

unsigned long main_thread = 0;
std::atomic<bool> has_run = false;
bool is_forked = false;

std::atomic<const InterruptWatch*> innermost = nullptr;
std::atomic<int> running_handlers = 0;
std::atomic<void (*)(int)> python_handler = nullptr;

std::atomic<int> pending_releases = 0;

bool is_main_thread() { return PyThread_get_thread_ident() == main_thread; }

}  // namespace

void prepare_calls() {
  main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] {
    is_forked = has_run;
    main_thread = PyThread_get_thread_ident();
  });
}

void prepare_exit() {
  {
    const nb::gil_scoped_release unlocked;
    for (int left = is_forked ? 0 : pending_releases.load(); left > 0; left = pending_releases)
      pending_releases.wait(left);
  }
  // From now on, Python ends a daemon thread that asks for the GIL by unwinding it, which a destructor on the
  // way turns into an abort. Such a thread can as well stand still.
  static const std::terminate_handler earlier = std::set_terminate([] {
    while (!is_main_thread() && Py_IsInitialized() == 0) pause();
    earlier();
  });
}

void InEngine::check_not_forked() {
  if (is_forked) {
    throw Error(
        "this process is a fork of one that had used Shoal, and has none of its threads. Start processes "
        "with "
        "multiprocessing.get_context(\"spawn\"), or with `shoal launch`.");
  }
  if (!has_run.load(std::memory_order_relaxed)) has_run = true;
}

InterruptWatch::InterruptWatch(const CancellationToken& token)
    : token_(token), is_watching_(is_main_thread()) {
  if (!is_watching_) return;
  // signal.signal() may have replaced the handler since the last call.
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if (handler != on_signal && handler != SIG_DFL && handler != SIG_IGN &&
      (action.sa_flags & SA_SIGINFO) == 0) {
    python_handler = std::exchange(action.sa_handler, on_signal);
    sigaction(SIGINT, &action, nullptr);
  }
  outer_ = innermost;
  innermost = this;
}

InterruptWatch::~InterruptWatch() {
  if (!is_watching_) return;
  innermost = outer_;
  // A handler on another thread may still be looking at this watch.
  while (running_handlers > 0) std::this_thread::yield();
  token_.reset();
}

void InterruptWatch::on_signal(int number) {
  // Python comes first, so that it knows of the signal by the time that a call ends.
  python_handler.load()(number);
  ++running_handlers;
  for (const InterruptWatch* watch = innermost; watch != nullptr; watch = watch->outer_)
    watch->token_.cancel();
  --running_handlers;
}

void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

WaitLimit limit_of(Timeout timeout) {
  if (!timeout) return {};
  if (std::isnan(*timeout) || *timeout < 0)
    throw InvalidArgument("the time-out is negative or not a number. Give it in seconds, or None.");
  return {Seconds(*timeout)};
}

void release(std::shared_ptr<void> object) {
  if (!object) return;
  if (is_forked) {
    // Its threads stayed in the parent, so waiting for them would never end.
    static auto& abandoned = *new std::vector<std::shared_ptr<void>>;
    abandoned.push_back(std::move(object));
  } else if (is_main_thread()) {
    const nb::gil_scoped_release unlocked;
    object.reset();
  } else {
    // The garbage collector may be running on one of the object's own threads.
    ++pending_releases;
    std::thread([last = std::move(object)]() mutable {
      last.reset();
      --pending_releases;
      pending_releases.notify_all();
    }).detach();
  }
}

}  // namespace shoal::python
