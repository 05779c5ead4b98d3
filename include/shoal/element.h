#pragma once

// What flows through datasets and queues: trees of arrays and byte strings.

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "shoal/array.h"
#include "shoal/tree.h"

namespace shoal::detail {
template <class Tree>
concept BranchingTree = requires { Tree::shoal_field_names(); } || requires {
  std::tuple_size<Tree>::value;
} || requires { typename Tree::mapped_type; } || std::is_same_v<Tree, Arrays>;
}  // namespace shoal::detail

namespace shoal::data {

/// An immutable n-dimensional array of byte strings, on the host. Copies are cheap, and threads may share it.
class Bytes {
 public:
  /// No value, like `Array()`.
  Bytes() = default;
  /// One string, with the shape [].
  Bytes(std::string text);
  Bytes(const char* text) : Bytes(std::string(text)) {}
  /// With the shape [n].
  explicit Bytes(const std::vector<std::string>& strings);
  /// Copies `strings`, in row-major order.
  Bytes(const std::vector<std::string_view>& strings, Shape shape);
  /// Takes over `text`, which is the strings one after another, each ending at its entry of `ends`. The shape
  /// is [n].
  static Bytes from_joined(std::string text, std::vector<std::size_t> ends);

  [[nodiscard]] bool defined() const { return content_ != nullptr; }
  [[nodiscard]] const Shape& shape() const;
  [[nodiscard]] std::int64_t size() const { return element_count(shape()); }
  /// The string at a row-major position. The view lasts as long as a copy of this value.
  [[nodiscard]] std::string_view at(std::int64_t position) const;
  /// The only string.
  [[nodiscard]] std::string_view item() const;
  [[nodiscard]] std::vector<std::string> to_vector() const;

 private:
  struct Content;
  [[nodiscard]] const Content& content() const;

  std::shared_ptr<const Content> content_;
};

/// One leaf of an element.
using Value = std::variant<Array, Bytes>;

struct BytesType {
  friend bool operator==(BytesType, BytesType) = default;
};
inline constexpr BytesType kBytes;
/// A `DType`, or `kBytes`.
using ValueType = std::variant<DType, BytesType>;

ValueType type_of(const Value& value);
const Shape& shape_of(const Value& value);

/// The leaves of a tree, each under its path. Those of a plain tuple are "0", "1" and so on.
///
///     Element pair{image, label};
///     Element named = Element::named({{"image", image}, {"file", Bytes("a.png")}});
///     Element from_struct = Example{image, label};  // Any tree; its leaves may be Bytes too.
class Element {
 public:
  Element() = default;
  Element(std::initializer_list<Value> values) : Element(std::vector<Value>(values)) {}
  explicit Element(std::vector<Value> values);
  Element(Bytes bytes);
  Element(Array array);
  /// Static values, such as numbers and std::strings in a struct, are no leaves and are not carried.
  template <detail::BranchingTree Tree>
  Element(const Tree& tree);
  static Element named(std::vector<std::pair<std::string, Value>> leaves);

  [[nodiscard]] std::size_t size() const { return values_.size(); }
  [[nodiscard]] const std::vector<Value>& values() const { return values_; }
  [[nodiscard]] bool has_names() const { return paths_ != nullptr; }
  [[nodiscard]] std::string path(std::size_t index) const;

  /// These throw, describing the element, if there is no such leaf or it is of the other kind.
  [[nodiscard]] const Array& array(std::size_t index = 0) const;
  [[nodiscard]] const Array& array(std::string_view path) const { return array(find(path)); }
  [[nodiscard]] const Bytes& bytes(std::size_t index = 0) const;
  [[nodiscard]] const Bytes& bytes(std::string_view path) const { return bytes(find(path)); }

  /// As a typed tree. Leaves go to the fields of their paths, or in order if one side has no names. `like`
  /// gives the lengths of vectors, the keys of maps and the static values; `Arrays` and `NamedArrays` need
  /// none.
  template <class Tree>
  [[nodiscard]] Tree as(Tree like = {}) const;

  /// The same paths over other values.
  [[nodiscard]] Element with_values(std::vector<Value> values) const;
  [[nodiscard]] bool same_paths(const Element& other) const;

 private:
  [[nodiscard]] std::size_t find(std::string_view path) const;

  std::vector<Value> values_;
  std::shared_ptr<const std::vector<std::string>> paths_;
};

/// Paths, types and shapes, such as "(image: u8[28, 28], file: bytes[])".
std::string to_string(const Element& element);
using shoal::to_string;

}  // namespace shoal::data

namespace shoal::detail {

/// Finds the places in a tree that can hold a leaf, the empty ones too.
template <class ArrayType, class BytesType>
struct PlaceVisitor : PathVisitor {
  std::vector<std::variant<ArrayType*, BytesType*>> places;
};
using LeafPlaces = PlaceVisitor<Array, data::Bytes>;
using ConstLeafPlaces = PlaceVisitor<const Array, const data::Bytes>;

// These extend the walk of shoal/tree.h.
void walk(Array& leaf, LeafPlaces& visitor);
void walk(data::Bytes& leaf, LeafPlaces& visitor);
void walk(const Array& leaf, ConstLeafPlaces& visitor);
void walk(const data::Bytes& leaf, ConstLeafPlaces& visitor);

data::Element collect_leaves(const ConstLeafPlaces& tree);
void place_leaves(const data::Element& element, const LeafPlaces& tree);

}  // namespace shoal::detail

namespace shoal::data {

template <detail::BranchingTree Tree>
Element::Element(const Tree& tree) {
  detail::ConstLeafPlaces visitor;
  detail::walk(tree, visitor);
  *this = detail::collect_leaves(visitor);
}

template <class Tree>
Tree Element::as(Tree like) const {
  if constexpr (std::is_same_v<Tree, Element>) {
    like = *this;
  } else {
    if constexpr (std::is_same_v<Tree, Arrays>) like.resize(size());
    if constexpr (std::is_same_v<Tree, NamedArrays>) {
      for (std::size_t i = 0; i < size(); ++i) like[path(i)];
    }
    detail::LeafPlaces visitor;
    detail::walk(like, visitor);
    detail::place_leaves(*this, visitor);
  }
  return like;
}

}  // namespace shoal::data
