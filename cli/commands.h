#pragma once

// The subcommands. Each prints its results, and throws if it fails.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "data_settings.h"
#include "shoal/cancellation.h"
#include "shoal/device.h"
#include "shoal/distributed.h"
#include "shoal/models.h"
#include "values.h"

namespace shoal::cli {

/// Where a command computes. With a given number of shards, none of it changes a result.
struct Hardware {
  /// A count, or names with commas between them. All devices when empty.
  std::string devices;
  int threads = 0;
  /// 0 where they are not given.
  double timeout_seconds = 0;
  int min_workers = 0;
  ByteCount device_memory{};

  /// Joins the job, if a launcher started this process. It comes before `start`.
  void join() const;
  /// Sets the devices up, which can be done once. Unless they are given, the job gets `wanted`, or one per
  /// core.
  [[nodiscard]] std::vector<Device> start(int wanted = 0) const;
  [[nodiscard]] WaitLimit wait() const;
};

void list_devices(const Hardware& hardware);

struct TrainArguments {
  std::string out{}, config{};
  bool resume = false, profile = false;
  /// Those of `for_each_setting` that the command line gives, by name.
  std::map<std::string, std::string> settings{};
};
/// Returns the signal that stopped it, or 0.
int train(const TrainArguments& arguments, const Hardware& hardware);

struct EvalArguments {
  std::string run, data;
  bool whole = false, json = false;
  TableSpelling spelling{};
};
void eval(const EvalArguments& arguments, const Hardware& hardware);

struct PredictArguments {
  std::string run, data, id;
  TableSpelling spelling{};
};
void predict(const PredictArguments& arguments, const Hardware& hardware);

struct GenerateArguments {
  std::string run, prompt;
  std::int64_t length = 500;
  models::SamplingOptions sampling;
};
void generate(const GenerateArguments& arguments, const Hardware& hardware);

void export_model(const std::string& run, const std::string& out);

struct PlanArguments {
  std::string model;
  int devices = usable_cores(), hosts = 1;
  ByteRate bandwidth{1'250'000'000};
  /// 0 or empty where they are not given.
  int threads = 0;
  ByteCount device_memory{};
  double gflops = 0;
  ByteRate memory_bandwidth{};
  std::int64_t outputs = 0;
  Shape input{};
  bool json = false;
  /// As for `train`.
  std::map<std::string, std::string> settings{};
};
void plan(const PlanArguments& arguments);

struct BenchArguments {
  std::string workload;
  double seconds = 2;
  bool json = false, profile = false;
  /// As for `train`.
  std::map<std::string, std::string> settings;
};
void bench(const BenchArguments& arguments, const Hardware& hardware);

struct ServerArguments {
  std::string cluster, job, root = ".";
  int task = 0;
  /// 0 where they are not given.
  ByteCount max_memory{};
  std::int64_t max_ops = 0;
};
/// Returns at SIGINT or SIGTERM.
void server(const ServerArguments& arguments, const Hardware& hardware);

struct LaunchArguments {
  distributed::LaunchOptions options;
  /// 0 where they are not given.
  double timeout_seconds = 0;
  int min_workers = 0;
};
/// Returns the exit status.
int launch(const LaunchArguments& arguments);

}  // namespace shoal::cli
