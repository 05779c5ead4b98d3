// Dtypes, devices, and arrays with their exchange through DLPack.

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "shoal/detail/shared_constant.h"
#include "shoal/interop.h"
#include "shoal/maps.h"
#include "shoal/profile.h"

namespace shoal::python {
namespace {

using Code = nb::dlpack::dtype_code;
using Foreign = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using ForeignOnCard = nb::ndarray<nb::ro, nb::device::cuda>;

constexpr std::array kDTypes{DType::boolean, DType::u8,  DType::u32, DType::i32, DType::i64,
                             DType::bf16,    DType::f16, DType::f32, DType::f64};

nb::dlpack::dtype to_dlpack(DType dtype, Code code) {
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

nb::dlpack::dtype to_dlpack(DType dtype) {
  if (dtype == DType::boolean) return to_dlpack(dtype, Code::Bool);
  if (dtype == DType::bf16) return to_dlpack(dtype, Code::Bfloat);
  if (dtype == DType::u8 || dtype == DType::u32) return to_dlpack(dtype, Code::UInt);
  return to_dlpack(dtype, is_floating(dtype) ? Code::Float : Code::Int);
}

Shape shape_of(const auto& x) { return {x.shape_ptr(), x.shape_ptr() + x.ndim()}; }

/// Nothing if Shoal lacks the dtype, or the elements are not aligned.
MaybeArray borrow(const Foreign& x) {
  for (const DType dtype : kDTypes) {
    if (to_dlpack(dtype) != x.dtype() || reinterpret_cast<std::uintptr_t>(x.data()) % size_of(dtype) != 0)
      continue;
    const auto owner = std::make_shared<Foreign>(x);
    const InEngine unlocked;
    return Array::from_memory(dtype, shape_of(x), {owner, static_cast<const std::byte*>(x.data())});
  }
  return std::nullopt;
}

/// The producer has made this thread's stream on `gpu` wait for `x`. Nothing if Shoal lacks the dtype, or the
/// elements are not in row-major order.
MaybeArray borrow_on_card(const ForeignOnCard& x, const Device& gpu) {
  const auto dtype = std::ranges::find(kDTypes, x.dtype(), [](DType own) { return to_dlpack(own); });
  if (dtype == kDTypes.end()) return std::nullopt;
  std::int64_t stride = 1;
  for (std::size_t axis = x.ndim(); axis-- > 0 && x.size() > 0; stride *= x.shape_ptr()[axis]) {
    if (x.shape(axis) > 1 && x.stride(axis) != stride) return std::nullopt;
  }
  const auto owner = std::make_shared<ForeignOnCard>(x);
  const InEngine unlocked;
  return interop::borrow(*dtype, shape_of(x), {owner, static_cast<const std::byte*>(x.data())}, gpu);
}

/// `as_bits` is for NumPy, which takes bf16 only as 16-bit integers. Without `card`, the elements go to the
/// host.
nb::ndarray<nb::array_api, nb::ro> lend(const Array& x, bool as_bits, std::optional<int> card) {
  using Memory = std::shared_ptr<const std::byte>;
  auto memory = [&] {
    const InEngine unlocked;
    return std::make_unique<Memory>(card ? interop::lend(x) : x.memory());
  }();
  const std::byte* const first = memory->get();
  const nb::capsule owner(memory.release(), [](void* held) noexcept {
    std::default_delete<Memory>()(static_cast<Memory*>(held));
  });
  const std::vector<std::size_t> shape(x.shape().begin(), x.shape().end());
  return {first,
          shape.size(),
          shape.data(),
          owner,
          nullptr,
          as_bits ? to_dlpack(x.dtype(), Code::UInt) : to_dlpack(x.dtype()),
          card ? nb::device::cuda::value : nb::device::cpu::value,
          card.value_or(0)};
}

nb::tuple shape_tuple(const Array& x) { return nb::tuple(nb::cast(x.shape())); }

void bind_devices(nb::module_& module) {
  nb::class_<Device>(module, "Device", "A GPU, or a set of cores with its own threads.")
      .def_prop_ro("name", &Device::name, "Such as \"cpu:0\".")
      .def_prop_ro(
          "id",
          [](const Device& device) { return std::stoi(device.name().substr(device.name().find(':') + 1)); })
      .def_prop_ro("platform",
                   [](const Device& device) { return device.name().substr(0, device.name().find(':')); })
      .def_prop_ro("device_kind", &Device::description, "The processor and its instruction set, or the card.")
      .def_prop_ro("threads", &Device::threads)
      .def(
          "memory_stats",
          [](const Device& device) {
            const DeviceMemory memory = device.memory();
            return std::map<std::string, std::int64_t>{{"bytes_in_use", memory.in_use},
                                                       {"peak_bytes_in_use", memory.peak},
                                                       {"bytes_limit", memory.limit}};
          },
          "What its arrays and programs take, the most since the limit was set, and that limit or 0.")
      .def("limit_memory", &Device::limit_memory, nb::arg("bytes"),
           "Makes a request past `bytes` raise OutOfMemory. 0 lifts the limit.")
      .def("__eq__",
           [](const Device& device, nb::handle other) {
             return nb::isinstance<Device>(other) && device == nb::cast<Device>(other);
           })
      .def("__hash__", [](const Device& device) { return std::hash<std::string>()(device.name()) / 2; })
      .def("__repr__", &Device::name);
  nb::class_<Profiler>(module, "Profiler")
      .def(nb::init<>())
      .def("stop", &Profiler::stop)
      .def("summary", &Profiler::summary)
      .def("chrome_trace", &Profiler::chrome_trace);
  module.def("configure_cpu", [](int count, int threads) { configure_cpu({count, threads}); });
  module.def("configure_gpu",
             [](int split, double fraction, bool tf32) { configure_gpu({split, fraction, tf32}); });
  module.def("devices", [] { return devices(); }, kUnlocked);
  module.def("all_devices", [] { return all_devices(); }, kUnlocked);
  module.def("device_count", device_count, kUnlocked);
  module.def("find_device", [](const std::string& name) { return find_device(name); }, kUnlocked);
  module.def("device_put", detail::device_put, kUnlocked);
  module.def("replicate", detail::replicate, kUnlocked);
  module.def("shard", detail::shard, kUnlocked);
}

}  // namespace

void bind_arrays(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (const DType dtype : kDTypes) dtypes.value(std::string(name_of(dtype)).c_str(), dtype);

  nb::class_<Array> array(
      module, "Array", nb::is_weak_referenceable(),
      "An immutable n-dimensional array. Inside a transform it is a tracer, without values.");
  bind_devices(module);
  array.def_prop_ro("shape", shape_tuple, nb::sig("def shape(self) -> tuple[int, ...]"))
      .def_prop_ro("ndim", &Array::ndim)
      .def_prop_ro("size", &Array::size)
      .def_prop_ro("nbytes", &Array::nbytes)
      .def_prop_ro("weak_type", &Array::weakly_typed,
                   "Whether it yields to the dtype of the array it meets.");

  module.def("dtype_of", &Array::dtype);
  module.def("devices_of", &Array::devices, kUnlocked);
  module.def("is_tracer", &Array::is_tracer);
  module.def("promote_types", promote_types);
  module.def("boolean", [](bool value) { return Array(value); });
  module.def("weak_integer", [](std::int64_t value) { return Array(value); });
  module.def("weak_float", [](double value) { return Array(value); });
  module.def(
      "copy_of",
      [](DType dtype, const Foreign& x) {
        return detail::shared_constant(dtype, shape_of(x),
                                       {static_cast<const std::byte*>(x.data()), x.nbytes()});
      },
      kUnlocked, nb::sig("def copy_of(dtype: DType, x: object, /) -> Array"));
  module.def("borrow", borrow, nb::arg("x").noconvert(), nb::sig("def borrow(x: object) -> Array | None"));
  module.def("borrow_on_card", borrow_on_card, nb::arg("x").noconvert(), nb::arg("gpu"),
             nb::sig("def borrow_on_card(x: object, gpu: Device) -> Array | None"));
  module.def("lend", lend, nb::arg("x"), nb::arg("as_bits"), nb::arg("card") = nb::none(),
             nb::sig("def lend(x: Array, as_bits: bool, card: int | None = None) -> typing.Any"));
  module.def("ordinal_of", interop::ordinal_of);
  module.def("stream_of", interop::stream_of, kUnlocked);
}

}  // namespace shoal::python
