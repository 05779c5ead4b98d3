#pragma once

// What the launchers that start a job say about it, through environment variables.

#include <optional>
#include <string>

#include "shoal/distributed.h"

namespace shoal::detail {

struct Placement {
  /// For messages: "mpirun".
  std::string launcher;
  /// The variable that gives `workers`, if one does.
  std::string size_variable;
  int rank = 0;
  int workers = 1;
  /// On this host. 0 if that is not known.
  int local_workers = 0;
  std::string coordinator{};
  /// See `MembershipClient::Options`.
  std::string entry{};
  /// The launcher hosts the coordinator. Otherwise rank 0 does.
  bool hosted = false;
  /// Tells this job from another that came to the same port.
  std::string job{};
  int restarts = 0;
  /// How many parameter servers the job has, unless its launcher tells the coordinator.
  int servers = 0;
  /// Set if this process is one of them. It listens at a free port unless it has an address.
  std::optional<int> server{};
  std::string server_address{};
  /// TensorFlow's task that scores checkpoints beside a job.
  bool is_evaluator = false;
};

/// This process's place, from `options` and the innermost launcher. Nothing if it runs alone.
std::optional<Placement> find_placement(const distributed::JobOptions& options);

/// A sentence for the log of a wait, with a space before it.
std::string why_others_are_expected(const Placement& placement);

// Each takes what was given, or else its variable, or else the default.
distributed::Security security_from(distributed::Security given);
Seconds timeout_from(std::optional<Seconds> given);
int min_workers_from(std::optional<int> given);

}  // namespace shoal::detail
