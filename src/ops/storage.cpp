#include "ops/storage.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>

#include "base/fail.h"
#include "base/numeric.h"
#include "ops/trace.h"

namespace shoal {

Array deferred_array(DType dtype, Shape shape, ElementReader reader) {
  return detail::make_deferred({dtype, std::move(shape)}, std::move(reader));
}

}  // namespace shoal

namespace shoal::detail {

struct Deferred::Values {
  ElementReader reader;
  std::mutex mutex{};
  /// Once something has needed all of it.
  Stored whole{};
};

const ElementReader& Deferred::reader() const { return values->reader; }

namespace {

Stored made_whole(Deferred::Values& values, const Type& type) {
  const std::lock_guard lock(values.mutex);
  if (!values.whole.data) {
    Stored whole{host_device().allocate(type.bytes()), &host_device()};
    values.reader({{{0, type.size()}}}, {whole.data.get(), type.bytes()});
    values.whole = std::move(whole);
  }
  return values.whole;
}

template <class T>
T literal_as(const Literal& literal) {
  return std::visit([](auto value) { return saturating_cast<T>(value); }, literal);
}

Literal converted(const Literal& literal, DType dtype) {
  if (dtype == DType::boolean) return std::int64_t{literal_as<double>(literal) != 0};
  if (dtype == DType::bf16) return bf16_to_float(float_to_bf16(literal_as<float>(literal)));
  if (dtype == DType::f16) return f16_to_float(float_to_f16(literal_as<float>(literal)));
  return visit_dtype(dtype, [&]<class T>(T /*tag*/) -> Literal {
    return std::conditional_t<std::is_integral_v<T>, std::int64_t, double>{literal_as<T>(literal)};
  });
}

Stored encode(const Literal& literal, DType dtype) {
  const auto word = std::make_shared<std::uint64_t>();
  std::visit([&](auto number) { encode_number(number, dtype, word.get()); }, literal);
  return {Buffer(word, reinterpret_cast<std::byte*>(word.get())), &host_device()};
}

Stored gather(const Sharded& sharded, const Type& type) {
  Stored whole{host_device().allocate(type.bytes()), &host_device()};
  if (type.size() == 0) return whole;
  const auto rows =
      static_cast<std::size_t>(element_count({type.shape.begin(), type.shape.begin() + sharded.axis}));
  const std::size_t run = type.bytes() / rows / sharded.shards.size();
  for (std::size_t index = 0; index < sharded.shards.size(); ++index) {
    const Stored shard = within_reach(host_device(), sharded.shards[index], rows * run);
    for (std::size_t row = 0; row < rows; ++row)
      std::memcpy(whole.data.get() + (row * sharded.shards.size() + index) * run,
                  shard.data.get() + row * run, run);
  }
  count_bytes_to_host(type.bytes());
  return whole;
}

}  // namespace

Array make_array(Type type, ArrayImpl::Storage storage) {
  return Array(std::make_shared<ArrayImpl>(ArrayImpl{std::move(type), std::move(storage)}));
}

Array make_deferred(Type type, ElementReader reader) {
  const auto values = std::make_shared<Deferred::Values>();
  values->reader = std::move(reader);
  return make_array(std::move(type), Deferred{values});
}

Array make_literal(Literal value, DType dtype, bool weak) {
  const bool keeps_digits = weak && is_floating(dtype);
  return make_array({dtype, {}, weak}, keeps_digits ? literal_as<double>(value) : converted(value, dtype));
}

Types types_of(const Arrays& arrays) {
  Types types;
  types.reserve(arrays.size());
  for (const Array& x : arrays) types.push_back(type_of(x));
  return types;
}

Stored resident(const Array& x) {
  if (const auto* stored = held_as<Stored>(x)) return *stored;
  if (const auto* literal = held_as<Literal>(x)) return encode(*literal, x.dtype());
  if (const auto* sharded = held_as<Sharded>(x)) return gather(*sharded, type_of(x));
  if (const auto* deferred = held_as<Deferred>(x)) return made_whole(*deferred->values, type_of(x));
  if (held_as<Traced>(x) != nullptr) {
    check_not_leaked(x);
    fail(
        "cannot read {}: it is a tracer, which has no values while a function is being transformed. Return "
        "it from the function and read it outside, or branch on it with cond or where.",
        to_string(type_of(x)));
  }
  fail(
      "the array {} was donated to a compiled function, which took its memory. Use that function's result, "
      "or leave the argument out of donate_argnums.",
      to_string(type_of(x)));
}

Stored contents(const Array& x) { return within_reach(host_device(), resident(x), x.nbytes()); }

Stored copy_to(DeviceImpl& device, const Stored& source, std::size_t bytes) {
  Stored copy{device.allocate(bytes), &device};
  copy_between(*source.device, source.data.get(), device, copy.data.get(), bytes);
  return copy;
}

Stored within_reach(DeviceImpl& device, Stored stored, std::size_t bytes) {
  if (device.can_use(*stored.device, stored.data.get())) return stored;
  if (!device.is_host()) count_bytes_to_device(bytes);
  return copy_to(device, stored, bytes);
}

void read_elements(const Array& x, std::span<const ElementRun> runs, std::span<std::byte> destination) {
  if (const auto* deferred = held_as<Deferred>(x)) return deferred->reader()(runs, destination);
  copy_runs(contents(x).data.get(), size_of(x.dtype()), runs, destination);
}

void copy_runs(const std::byte* elements, std::size_t width, std::span<const ElementRun> runs,
               std::span<std::byte> destination) {
  auto next = destination.begin();
  for (const ElementRun& run : runs)
    next = std::copy_n(elements + run.first * width, run.count * width, next);
}

Stored advanced(const Stored& stored, std::size_t offset) {
  return {Buffer(stored.data, stored.data.get() + offset), stored.device};
}

void donate(const Array& x) {
  if (held_as<Literal>(x) == nullptr) x.impl().storage = Donated{};
}

}  // namespace shoal::detail
