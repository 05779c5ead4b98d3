#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "shoal/device.h"
#include "shoal/dtype.h"
#include "shoal/shape.h"

namespace shoal {

namespace detail {
class ArrayImpl;
}

/// An immutable n-dimensional array. Copies are cheap and share the value; threads may share it freely.
///
/// Inside a transform an array is a tracer: it has a dtype and a shape, but no values to read yet.
class Array {
 public:
  /// No array. Trees skip it, and ops refuse it.
  Array() = default;

  /// A weakly typed scalar: it takes the dtype of the array it meets, so `x * 0.5` keeps x's dtype.
  template <class T>
    requires std::is_arithmetic_v<T>
  Array(T value) : Array(scalar(value)) {}

  /// Copies `values`, in row-major order.
  template <class T>
  Array(const std::vector<T>& values, Shape shape)
      : Array(from_values(std::span<const T>(values), std::move(shape))) {}

  /// Copies `bytes`, which must be exactly the array's elements in row-major order.
  static Array from_bytes(DType dtype, Shape shape, std::span<const std::byte> bytes);

  /// Lets `fill` write every element in row-major order, which saves a copy.
  static Array build(DType dtype, Shape shape, const std::function<void(std::span<std::byte>)>& fill);

  /// Shares `elements`, which are in host memory in row-major order. Shoal never writes to them, and nothing
  /// else may while the array or a view of it is in use. The last of those lets go of them, on any thread.
  static Array from_memory(DType dtype, Shape shape, std::shared_ptr<const std::byte> elements);

  [[nodiscard]] bool defined() const { return impl_ != nullptr; }
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] const Shape& shape() const;
  /// The extent of one axis; negative axes count from the end.
  [[nodiscard]] std::int64_t shape(int axis) const;
  [[nodiscard]] int ndim() const { return static_cast<int>(shape().size()); }
  [[nodiscard]] std::int64_t size() const { return element_count(shape()); }
  [[nodiscard]] std::size_t nbytes() const { return static_cast<std::size_t>(size()) * size_of(dtype()); }
  [[nodiscard]] bool weakly_typed() const;
  [[nodiscard]] bool is_tracer() const;

  /// Where the values are: one device, or one per shard.
  [[nodiscard]] std::vector<Device> devices() const;

  /// Whether both are copies of one array, which says nothing of arrays that only have equal values.
  [[nodiscard]] bool is(const Array& other) const { return impl_ == other.impl_; }

  /// The row at `index` of the first axis; negative indices count from the end.
  Array operator[](std::int64_t index) const;

  /// The only element, converted to T.
  template <class T>
  [[nodiscard]] T item() const {
    T value{};
    read(dtype_of<T>(), std::as_writable_bytes(std::span<T>(&value, 1)));
    return value;
  }

  /// The elements in row-major order, converted to T. Read booleans as std::uint8_t.
  template <class T>
  [[nodiscard]] std::vector<T> to_vector() const {
    std::vector<T> values(static_cast<std::size_t>(size()));
    read(dtype_of<T>(), std::as_writable_bytes(std::span<T>(values)));
    return values;
  }

  /// Writes the elements, converted to `dtype`, to `destination`, which must have exactly their size.
  void read(DType dtype, std::span<std::byte> destination) const;

  /// The elements in row-major order, with no copy if they are in one piece in host memory. They outlast
  /// the array, and its donation.
  [[nodiscard]] std::shared_ptr<const std::byte> memory() const;

  explicit Array(std::shared_ptr<detail::ArrayImpl> impl) : impl_(std::move(impl)) {}
  [[nodiscard]] detail::ArrayImpl& impl() const;

 private:
  static Array weak_float(double value);
  static Array weak_integer(std::int64_t value);
  static Array boolean(bool value);

  template <class T>
  static Array scalar(T value) {
    if constexpr (std::is_same_v<T, bool>) {
      return boolean(value);
    } else if constexpr (std::is_floating_point_v<T>) {
      return weak_float(static_cast<double>(value));
    } else {
      return weak_integer(static_cast<std::int64_t>(value));
    }
  }

  template <class T>
  static Array from_values(std::span<const T> values, Shape shape) {
    return from_bytes(dtype_of<T>(), std::move(shape), std::as_bytes(values));
  }

  std::shared_ptr<detail::ArrayImpl> impl_;
};

using Arrays = std::vector<Array>;

/// A one-dimensional array: `array({2.0f, 3.0f, 4.0f})`.
template <class T>
Array array(const std::vector<T>& values) {
  return Array(values, {static_cast<std::int64_t>(values.size())});
}
template <class T>
Array array(std::initializer_list<T> values) {
  return array(std::vector<T>(values));
}

/// Nested rows as NumPy prints them, with the middle of large arrays left out.
std::string to_string(const Array& x);
std::ostream& operator<<(std::ostream& stream, const Array& x);

}  // namespace shoal
