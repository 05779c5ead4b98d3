#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "shoal/dtype.h"
#include "shoal/shape.h"

namespace shoal::detail {

class Graph;
using GraphPtr = std::shared_ptr<const Graph>;

/// The elements of a constant, shared with the array that they came from.
struct Blob {
  std::shared_ptr<std::byte> data;
  std::size_t size = 0;

  friend bool operator==(const Blob&, const Blob&) = default;
};

/// Attributes are plain data, never closures, so that graphs can be compared, printed and sent.
using Attribute = std::variant<bool, std::int64_t, double, DType, std::string, Shape, Blob, GraphPtr>;

constexpr std::size_t combine_hash(std::size_t hash, std::size_t next) {
  return (hash ^ next) * 0x9E3779B97F4A7C15U + 1;
}

/// The static parameters of a node. A getter throws if the name is missing or holds another type.
class Attributes {
 public:
  using Entry = std::pair<std::string, Attribute>;

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries) : entries_(entries) {}

  [[nodiscard]] const Attribute* find(std::string_view name) const;
  [[nodiscard]] bool flag(std::string_view name) const;
  [[nodiscard]] std::int64_t integer(std::string_view name) const;
  [[nodiscard]] double number(std::string_view name) const;
  [[nodiscard]] DType dtype(std::string_view name) const;
  [[nodiscard]] const std::string& text(std::string_view name) const;
  [[nodiscard]] const Shape& integers(std::string_view name) const;
  [[nodiscard]] const Blob& blob(std::string_view name) const;
  [[nodiscard]] const GraphPtr& graph(std::string_view name) const;

  /// A copy with `name` added or replaced.
  [[nodiscard]] Attributes with(std::string_view name, Attribute value) const;

  [[nodiscard]] auto begin() const { return entries_.begin(); }
  [[nodiscard]] auto end() const { return entries_.end(); }

  /// Numbers compare by their bits; blobs and graphs by identity.
  friend bool operator==(const Attributes& a, const Attributes& b);
  [[nodiscard]] std::size_t hash() const;

 private:
  std::vector<Entry> entries_;
};

}  // namespace shoal::detail
