#include "ops/storage.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>

#include "base/fail.h"
#include "base/numeric.h"
#include "ops/sharded.h"
#include "ops/trace.h"

namespace shoal {

Array deferred_array(DType dtype, Shape shape, ElementReader reader) {
  return detail::make_deferred({dtype, std::move(shape)}, std::move(reader));
}

Array deferred_astype(const Array& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  return deferred_array(
      dtype, x.shape(), [x, dtype](std::span<const ElementRun> runs, std::span<std::byte> destination) {
        const auto fill = [&](std::span<std::byte> stored) { detail::read_elements(x, runs, stored); };
        Array::build(x.dtype(), {static_cast<std::int64_t>(destination.size() / size_of(dtype))}, fill)
            .read(dtype, destination);
      });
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

Stored gathered(const Array& x) {
  if (const Stored* replica = find_shard(x, {})) return *replica;
  // One lock serves all arrays, since a mutex in each would slow down making them.
  static std::mutex mutex;
  if (const std::lock_guard lock(mutex); x.impl().gathered.data) return x.impl().gathered;
  Stored whole = written_on(host_device(), x.nbytes(),
                            [&](std::span<std::byte> bytes) { read_sharded(x, {{{0, x.size()}}}, bytes); });
  const std::lock_guard lock(mutex);
  return x.impl().gathered = std::move(whole);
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
  if (held_as<Sharded>(x) != nullptr) return gathered(x);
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
  if (held_as<Sharded>(x) != nullptr) return read_sharded(x, runs, destination);
  copy_runs(contents(x).data.get(), size_of(x.dtype()), runs, destination);
}

void read_in_order(const Array& x, FunctionRef<void(std::span<const std::byte>)> use) {
  constexpr std::size_t kBytesAtOnce = 4 << 20;
  if (const auto* sharded = held_as<Sharded>(x); sharded != nullptr && sharded->fetched.defined())
    return read_in_order(sharded->fetched, use);
  const std::size_t width = size_of(x.dtype());
  const std::int64_t most =
      held_as<Deferred>(x) != nullptr ? static_cast<std::int64_t>(kBytesAtOnce / width) : x.size();
  std::vector<std::byte> bytes;
  for (std::int64_t first = 0; first < x.size(); first += most) {
    const ElementRun run{first, std::min(most, x.size() - first)};
    bytes.resize(run.count * width);
    run.count == x.size() ? x.read(x.dtype(), bytes) : read_elements(x, {&run, 1}, bytes);
    use(bytes);
  }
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
  if (held_as<Literal>(x) != nullptr) return;
  x.impl().storage = Donated{};
  x.impl().gathered = {};
}

}  // namespace shoal::detail
