#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/team.h"
#include "graph/attributes.h"
#include "runtime/layout.h"

namespace shoal::detail {

class Communicator;
class DeviceImpl;

/// Buffers and scratch memory start on a multiple of this. Views into them may not.
inline constexpr std::size_t kAlignment = 64;

/// Everything about a kernel that is known before it runs.
struct KernelSpec {
  std::string op;
  Attributes attributes;
  /// Dense, unless the back end said that it reads this input through strides.
  std::vector<Layout> inputs;
  /// Always dense. A kernel is not bound if all of them are empty, but its inputs may be empty.
  Types outputs;
};

/// What a run brings along. None of it is compiled in, so one program serves any devices.
struct RunContext {
  const Team& team;
  const WaitLimit& wait;
  /// Null outside pmap.
  Communicator* communicator = nullptr;
  /// Where a profile shows the run: the name of its device, as a rule.
  std::string_view track{};
  /// Where it runs. `Invocation` sets it.
  DeviceImpl* device = nullptr;
};

struct KernelCall {
  std::span<const std::byte* const> inputs;
  std::span<std::byte* const> outputs;
  /// `Kernel::scratch_bytes()` bytes with any content.
  std::byte* scratch;
  const RunContext& context;

  template <class T>
  [[nodiscard]] const T* input(std::size_t index) const {
    return reinterpret_cast<const T*>(inputs[index]);
  }
  template <class T>
  [[nodiscard]] T* output(std::size_t index) const {
    return reinterpret_cast<T*>(outputs[index]);
  }
};

/// An op bound to its shapes. Devices share one kernel and run it at the same time, so it holds no state.
class Kernel {
 public:
  Kernel() = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  virtual ~Kernel() = default;

  virtual void run(const KernelCall& call) const = 0;

  [[nodiscard]] virtual std::size_t scratch_bytes() const { return 0; }

  /// Whether `output` may be the very memory of the dense `input`, which has as many bytes.
  [[nodiscard]] virtual bool can_overwrite(std::size_t /*input*/, std::size_t /*output*/) const {
    return false;
  }

  /// Whether the host has to look at values or meet other ranks while it runs. If not, a device that queues
  /// its work can record the kernel once and play it back.
  [[nodiscard]] virtual bool needs_host() const { return false; }

  /// Further lines for the program's text, such as a nested program.
  [[nodiscard]] virtual std::string details() const { return {}; }
};

using KernelPtr = std::unique_ptr<Kernel>;

}  // namespace shoal::detail
