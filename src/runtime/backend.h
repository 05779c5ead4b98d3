#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/communicator.h"
#include "runtime/kernel.h"
#include "shoal/device.h"

namespace shoal::detail {

/// Device memory. The last owner hands it back to the device's cache; views alias a larger block.
using Buffer = std::shared_ptr<std::byte>;

/// The op that stands for a group of elementwise ops. Its "body" is a graph over scalars. Its inputs have
/// one element count, any shapes and any strides; its outputs are flat. With an empty body it copies.
///
/// A back end's `LoopLimits` can allow two more things:
/// - With a "width" above 0, the elements form rows of that width. The body then holds sums of the columns,
///   and reductions of the rows, and inputs and outputs may have one value for each row.
/// - The operands may be those of several loops with this body, one loop's after the other's.
inline constexpr std::string_view kFusedOp = "fused";

inline std::int64_t fused_width(const KernelSpec& spec) {
  return spec.attributes.find("width") != nullptr ? spec.attributes.integer("width") : 0;
}

struct LoopLimits {
  /// The widest rows that a loop reduces. With 0, loops reduce no rows.
  std::int64_t row_width = 0;
  /// The numbers of columns of which a loop can take the sums.
  std::int64_t fewest_columns = 0, most_columns = 0;
  /// The most inputs and outputs of loops that run as one kernel. With 0, each loop is a kernel.
  std::size_t batched_operands = 0;
};

class Launcher;
struct Program;

/// The kernels and the transport of one kind of device. All devices of the kind share it.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// For an elementwise op: whether it may stand in a fused body.
  [[nodiscard]] virtual bool has_kernel(std::string_view op, const Attributes& attributes,
                                        const Types& inputs) const = 0;
  [[nodiscard]] virtual bool reads_strided(std::string_view op, std::size_t input,
                                           const Layout& layout) const = 0;
  [[nodiscard]] virtual KernelPtr bind(const KernelSpec& spec) const = 0;
  [[nodiscard]] virtual std::unique_ptr<CommunicatorGroup> connect(const Shape& mesh) const = 0;

  /// If not, only the back end's own kernels and `DeviceImpl`'s copies may touch what its pointers point to.
  [[nodiscard]] virtual bool uses_host_memory() const = 0;
  /// The width of the column panels into which an f32 product packs its right operand, and so of the dense
  /// matrices that need no packing. Zero if there is no such width.
  [[nodiscard]] virtual std::int64_t panel_columns() const { return 0; }
  [[nodiscard]] virtual LoopLimits loop_limits() const { return {}; }
  /// Null where a program just runs its steps.
  [[nodiscard]] virtual std::shared_ptr<Launcher> launcher(const Program& /*program*/) const {
    return nullptr;
  }
  /// Communicators move the host's memory, so a back end with its own has to do more.
  virtual void run_collective(const Collective& collective, const KernelSpec& /*spec*/,
                              const KernelCall& call) const {
    call.context.communicator->run(collective, call.inputs, call.outputs, call.context.wait);
  }
};

class DeviceImpl {
 public:
  DeviceImpl() = default;
  DeviceImpl(const DeviceImpl&) = delete;
  DeviceImpl& operator=(const DeviceImpl&) = delete;
  virtual ~DeviceImpl() = default;

  [[nodiscard]] virtual const std::string& name() const = 0;
  [[nodiscard]] virtual std::string description() const = 0;
  [[nodiscard]] virtual const Backend& backend() const = 0;
  /// Aligned, with any content, and never null. Throws OutOfMemory.
  virtual Buffer allocate(std::size_t bytes) = 0;
  [[nodiscard]] virtual DeviceMemory memory() const = 0;
  virtual void limit_memory(std::size_t bytes) = 0;
  /// The first runs this device's programs, unless the caller stands in for it. The others help.
  [[nodiscard]] virtual const std::vector<Worker*>& workers() const = 0;

  [[nodiscard]] bool is_host() const { return backend().uses_host_memory(); }
  /// Whether kernels here can take the memory of `owner` at `data` as it lies.
  [[nodiscard]] virtual bool can_use(const DeviceImpl& owner, const std::byte* data) const = 0;

  // A kernel may only queue its work. These three come after all that the calling thread has queued here,
  // and are complete when they return.
  virtual void read(const std::byte* from, std::span<std::byte> to) = 0;
  virtual void write(std::span<const std::byte> from, std::byte* to) = 0;
  /// Between devices of this kind.
  virtual void copy(const std::byte* from, std::byte* to, std::size_t bytes) = 0;
  /// Waits for what the calling thread has queued.
  virtual void finish(const WaitLimit& limit) = 0;

  // For sharing a card's memory with other frameworks. See shoal/interop.h.
  [[nodiscard]] virtual int ordinal() const { return 0; }
  [[nodiscard]] virtual std::uintptr_t stream() { return 0; }
  /// Makes all later work here wait for what the driver's default stream has now.
  virtual void await_default_stream() noexcept {}
};

/// Copies between devices of any kinds.
void copy_between(DeviceImpl& source, const std::byte* from, DeviceImpl& target, std::byte* to,
                  std::size_t bytes);

using DeviceFactory = std::vector<std::unique_ptr<DeviceImpl>> (*)(const CpuOptions& options);

/// A back end for the host defines one of these. Its factory is called when devices are first needed.
struct PlatformRegistration {
  explicit PlatformRegistration(DeviceFactory factory);
};

DeviceImpl& default_device();
/// Where arrays lie that the host makes or reads.
DeviceImpl& host_device();
const std::vector<Device>& host_devices();

/// `chosen`, or if it is empty all devices, with `devices()` first. Throws if one is listed twice.
std::vector<Device> distinct_devices(std::string_view caller, const std::vector<Device>& chosen);
/// The same for devices that run one program: `devices()` by default, and all of one kind.
std::vector<Device> alike_devices(std::string_view caller, const std::vector<Device>& chosen);

/// The caller, standing in for the first device's first worker, with the other workers of `devices`.
Team team_of(const std::vector<Device>& devices);

// These feed `memory_counters()`.
void count_bytes_to_host(std::size_t bytes);
void count_bytes_to_device(std::size_t bytes);
void count_system_allocation();

}  // namespace shoal::detail
