#pragma once

#include <any>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/dataflow.h"
#include "compile/regions.h"
#include "runtime/program.h"
#include "shoal/array.h"
#include "shoal/placement.h"

namespace shoal::detail {

/// Each is an Array, unless a host op gave it.
using Operands = std::vector<std::any>;

/// How a host op is to be run.
struct HostPace {
  bool blocks = false;
  /// If it is not empty, the op waits for an arrival, which this describes.
  std::string awaited{};
};

/// Runs the host ops of one call.
class Host {
 public:
  virtual ~Host() = default;

  virtual Operands run(const Graph& graph, const Node& node, const Operands& inputs,
                       const WaitLimit& limit) = 0;
  /// Has `release` called, on any thread, once what `node` awaits is there.
  virtual void on_arrival(const Node& node, std::function<void()> release) = 0;
};

/// A graph whose nodes have devices of this process, as compiled regions and the host ops between them. It is
/// immutable.
class PlacedProgram {
 public:
  /// `devices` are all that it may use.
  PlacedProgram(Flow flow, const std::vector<Device>& devices, const PlacementOptions& options,
                const std::function<HostPace(const Node&)>& pace_of = {});

  [[nodiscard]] const Graph& graph() const { return flow_.graph; }
  /// `host` may be null for a graph without host ops.
  Operands run(Operands inputs, const WaitLimit& limit, Host* host = nullptr) const;
  /// Each region with its device, for people.
  [[nodiscard]] std::string text() const;

 private:
  struct Site {
    Device device;
    Team team;
    Dataflow::Lane lane;
  };

  struct Part {
    Region region;
    std::size_t site = 0;
    /// With neither, it is a host op.
    std::optional<Program> program{};
    Array constant{};
    bool awaits = false;
  };

  void add_sites(const std::vector<Device>& devices, const PlacementOptions& options);
  [[nodiscard]] Operands compute(const Part& part, const Operands& inputs, const WaitLimit& limit) const;

  Flow flow_;
  std::vector<Site> sites_;
  std::vector<Part> parts_;
  Dataflow dataflow_;
  /// By value. An output has one more.
  std::vector<int> reads_;
};

/// The same for a graph whose nodes are only pinned. It logs to stderr.
PlacedProgram place_on(const Graph& graph, const std::vector<Device>& devices,
                       const PlacementOptions& options, const WaitLimit& limit);

}  // namespace shoal::detail
