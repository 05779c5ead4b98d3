// Inside a transform these only change shapes: the compiled program decides where values are.

#include "ops/rules.h"
#include "ops/trace.h"
#include "shoal/maps.h"

namespace shoal::detail {
namespace {

Stored counted_copy(DeviceImpl& device, const Stored& source, std::size_t bytes) {
  count_bytes_to_device(bytes);
  return copy_to(device, source, bytes);
}

std::int64_t checked_count(std::string_view caller, const std::vector<Device>& devices) {
  if (devices.empty())
    fail("{}: the list of devices is empty. Give at least one, or leave it out for all.", caller);
  return std::ssize(alike_devices(caller, devices));
}

/// An array of `type` whose rows are copies, `stride` bytes apart in `x`, one on each device.
Array deal_rows(const Array& x, Type type, std::size_t stride, const std::vector<Device>& devices) {
  const Stored source = resident(x);
  Sharded sharded;
  for (const Device& device : devices) {
    sharded.shards.push_back(counted_copy(device.impl(), advanced(source, sharded.shards.size() * stride),
                                          type.bytes() / devices.size()));
  }
  return make_array(std::move(type), std::move(sharded));
}

}  // namespace

Array device_put(const Array& x, const Device& device) {
  if (is_tracing()) return x;
  const Stored source = resident(x);
  return make_array(
      type_of(x), source.device == &device.impl() ? source : counted_copy(device.impl(), source, x.nbytes()));
}

Array device_get(const Array& x) { return make_array(type_of(x), contents(x)); }

Array replicate(const Array& x, const std::vector<Device>& devices) {
  const std::int64_t count = checked_count("replicate", devices);
  return is_tracing() ? repeat_in_front(x, count) : deal_rows(x, stacked_type(type_of(x), count), 0, devices);
}

Array shard(const Array& x, const std::vector<Device>& devices) {
  const std::int64_t count = checked_count("shard", devices);
  if (x.ndim() == 0 || x.shape(0) % count != 0) {
    fail(
        "shard: the first axis of {} does not divide among {} devices. Pad or cut it to a multiple of that, "
        "or use shard_sum.",
        to_string(type_of(x)), count);
  }
  const Shape shape = joined({count, x.shape(0) / count}, part(x.shape(), 1));
  return is_tracing() ? reshape(x, shape)
                      : deal_rows(x, with_shape(type_of(x), shape), x.nbytes() / count, devices);
}

}  // namespace shoal::detail
