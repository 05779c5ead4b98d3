#pragma once

// Mapping a function over an axis: vectorised on one device, or in parallel on many.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shoal/cancellation.h"
#include "shoal/detail/flat.h"
#include "shoal/device.h"

namespace shoal {

/// The axis along which an argument or a result is mapped.
using MappedAxis = std::optional<int>;

/// As an in-axis: every instance gets the whole argument. As an out-axis: the result is the same for all.
inline constexpr MappedAxis kBroadcast = std::nullopt;

struct VmapOptions {
  /// The name by which collectives refer to the mapped axis.
  std::string axis_name{};
  /// One axis for all arguments, or one for each. It applies to all of an argument's leaves.
  std::vector<MappedAxis> in_axes{0};
  /// One axis for all leaves of the result, or one for each leaf.
  std::vector<MappedAxis> out_axes{0};
  /// Needed only when no argument is mapped.
  std::optional<std::int64_t> axis_size{};
};

/// See VmapOptions and JitOptions for the fields they share.
struct PmapOptions {
  std::string axis_name{};
  std::vector<MappedAxis> in_axes{0};
  /// kBroadcast gives the first device's result.
  std::vector<MappedAxis> out_axes{0};
  std::optional<std::int64_t> axis_size{};
  std::vector<int> donate_argnums{};
  /// The devices to take, in order, as many as are needed. `devices()` when empty.
  std::vector<Device> devices{};
  WaitLimit wait{};
};

namespace detail {

struct Vmap {
  FlatResult operator()(const FlatArguments& arguments, const TreeFunction& function) const;
  VmapOptions options;
};

class Pmap {
 public:
  explicit Pmap(PmapOptions options);
  FlatResult operator()(const FlatArguments& arguments, const TreeFunction& function) const;
  [[nodiscard]] std::vector<std::string> compile_reasons() const;
  [[nodiscard]] std::string program_text(const FlatArguments& arguments, const TreeFunction& function) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

Array device_put(const Array& x, const Device& device);
Array device_get(const Array& x);
Array replicate(const Array& x, const std::vector<Device>& devices);
Array shard(const Array& x, const std::vector<Device>& devices);

}  // namespace detail

/// `function` over a batch, as whole-batch ops.
template <class Function>
auto vmap(Function function, VmapOptions options = {}) {
  return detail::Transformed(std::move(function), detail::Vmap{std::move(options)});
}

/// Compiles `function` as `jit` does, and runs one instance on each device. The results stay on their
/// devices, so passing them to the next call copies nothing. A pmap inside a pmap takes the product of both
/// sizes in devices. If an instance throws, the others are released and the caller gets that exception.
template <class Function>
auto pmap(Function function, PmapOptions options = {}) {
  return detail::Transformed(std::move(function), detail::Pmap(std::move(options)));
}

/// A copy of `tree` on `device`.
template <class Tree>
Tree device_put(const Tree& tree, const Device& device) {
  return tree_map([&](const Array& leaf) { return detail::device_put(leaf, device); }, tree);
}

/// `tree` with each leaf in one piece in host memory.
template <class Tree>
Tree device_get(const Tree& tree) {
  return tree_map(detail::device_get, tree);
}

/// Gives each leaf a first axis with one copy per device, ready for pmap.
template <class Tree>
Tree replicate(const Tree& tree, const std::vector<Device>& on = devices()) {
  return tree_map([&](const Array& leaf) { return detail::replicate(leaf, on); }, tree);
}

/// Turns each leaf [n, ...] into [devices, n / devices, ...] with one part per device, ready for pmap.
template <class Tree>
Tree shard(const Tree& tree, const std::vector<Device>& on = devices()) {
  return tree_map([&](const Array& leaf) { return detail::shard(leaf, on); }, tree);
}

}  // namespace shoal
