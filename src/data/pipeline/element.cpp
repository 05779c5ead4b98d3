#include "shoal/element.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/fail.h"
#include "base/text.h"
#include "data/pipeline/stacking.h"

namespace shoal {

using detail::fail;

struct data::Bytes::Content {
  Shape shape;
  std::string text;
  /// Where each string but the last ends, so that a single one needs no list.
  std::vector<std::size_t> ends{};
  std::int64_t count = 1;
};

namespace data {

Bytes::Bytes(std::string text) : content_(std::make_shared<const Content>(Content{{}, std::move(text)})) {}

Bytes::Bytes(const std::vector<std::string>& strings)
    : Bytes(std::vector<std::string_view>(strings.begin(), strings.end()), {std::ssize(strings)}) {}

Bytes::Bytes(const std::vector<std::string_view>& strings, Shape shape) {
  if (element_count(shape) != std::ssize(strings)) {
    fail("Bytes: the shape {} has {} elements, but {} strings were given. Give one for each.",
         to_string(shape), element_count(shape), strings.size());
  }
  Content content{std::move(shape), {}, {}, std::ssize(strings)};
  content.text.reserve(std::transform_reduce(strings.begin(), strings.end(), std::size_t{0}, std::plus(),
                                             [](std::string_view text) { return text.size(); }));
  if (!strings.empty()) content.ends.reserve(strings.size() - 1);
  for (std::size_t i = 0; i < strings.size(); ++i) {
    if (i > 0) content.ends.push_back(content.text.size());
    content.text += strings[i];
  }
  content_ = std::make_shared<const Content>(std::move(content));
}

Bytes Bytes::from_joined(std::string text, std::vector<std::size_t> ends) {
  const std::int64_t count = std::ssize(ends);
  if (!std::ranges::is_sorted(ends) || (ends.empty() ? 0 : ends.back()) != text.size())
    fail("Bytes: the ends do not cut up {} bytes. Make them rise to that length.", text.size());
  if (count > 0) ends.pop_back();
  Bytes bytes;
  bytes.content_ = std::make_shared<const Content>(Content{{count}, std::move(text), std::move(ends), count});
  return bytes;
}

const Bytes::Content& Bytes::content() const {
  if (!content_) fail("undefined Bytes were used. Assign them a value first, or test them with defined().");
  return *content_;
}

const Shape& Bytes::shape() const { return content().shape; }

std::string_view Bytes::at(std::int64_t position) const {
  const Content& all = content();
  if (position < 0 || position >= all.count)
    fail("Bytes: there is no string {} among {}. Use a position below that count.", position, all.count);
  const auto index = static_cast<std::size_t>(position);
  const std::size_t begin = index == 0 ? 0 : all.ends[index - 1];
  return {all.text.data() + begin, (index < all.ends.size() ? all.ends[index] : all.text.size()) - begin};
}

std::string_view Bytes::item() const {
  if (content().count != 1)
    fail("Bytes: item() needs one string, but there are {}. Use at().", content().count);
  return content().text;
}

std::vector<std::string> Bytes::to_vector() const {
  std::vector<std::string> strings;
  for (std::int64_t i = 0; i < content().count; ++i) strings.emplace_back(at(i));
  return strings;
}

ValueType type_of(const Value& value) {
  const auto* array = std::get_if<Array>(&value);
  return array != nullptr ? ValueType(array->dtype()) : kBytes;
}

const Shape& shape_of(const Value& value) {
  return std::visit([](const auto& leaf) -> const Shape& { return leaf.shape(); }, value);
}

Element::Element(std::vector<Value> values) : values_(std::move(values)) {}
Element::Element(Bytes bytes) { values_.emplace_back(std::move(bytes)); }
Element::Element(Array array) { values_.emplace_back(std::move(array)); }

Element Element::named(std::vector<std::pair<std::string, Value>> leaves) {
  Element element;
  std::vector<std::string> paths;
  bool numbered = true;
  for (auto& [path, value] : leaves) {
    if (std::ranges::find(paths, path) != paths.end())
      fail("Element: two leaves are named \"{}\". Give each its own name.", path);
    numbered = numbered && path == std::to_string(paths.size());
    paths.push_back(std::move(path));
    element.values_.push_back(std::move(value));
  }
  if (!numbered) element.paths_ = std::make_shared<const std::vector<std::string>>(std::move(paths));
  return element;
}

std::string Element::path(std::size_t index) const {
  return paths_ ? paths_->at(index) : std::to_string(index);
}

std::size_t Element::find(std::string_view path) const {
  for (std::size_t i = 0; i < size(); ++i) {
    if (this->path(i) == path) return i;
  }
  fail("the element {} has no leaf \"{}\". Use one of its paths.", to_string(*this), path);
}

namespace {

template <class Leaf>
const Leaf& leaf_at(const Element& element, std::size_t index, std::string_view kind) {
  const Leaf* leaf = index < element.size() ? std::get_if<Leaf>(&element.values()[index]) : nullptr;
  if (leaf == nullptr) fail("the element {} has no {} at position {}.", to_string(element), kind, index);
  return *leaf;
}

}  // namespace

const Array& Element::array(std::size_t index) const { return leaf_at<Array>(*this, index, "array"); }
const Bytes& Element::bytes(std::size_t index) const { return leaf_at<Bytes>(*this, index, "byte strings"); }

Element Element::with_values(std::vector<Value> values) const {
  detail::check_leaf_count(size(), values.size());
  Element element(std::move(values));
  element.paths_ = paths_;
  return element;
}

bool Element::same_paths(const Element& other) const {
  return size() == other.size() &&
         (paths_ == other.paths_ || (paths_ && other.paths_ && *paths_ == *other.paths_));
}

std::string to_string(const Element& element) {
  std::size_t index = 0;
  const auto describe = [&](const Value& value) {
    return fmt::format("{}{}{}", element.has_names() ? element.path(index++) + ": " : "",
                       detail::type_name(type_of(value)), shoal::to_string(shape_of(value)));
  };
  return "(" + detail::join(element.values(), describe) + ")";
}

}  // namespace data

namespace detail {
namespace {

void add_place(auto& leaf, auto& visitor) {
  visitor.paths.push_back(visitor.path);
  visitor.places.emplace_back(&leaf);
}

}  // namespace

void walk(Array& leaf, LeafPlaces& visitor) { add_place(leaf, visitor); }
void walk(data::Bytes& leaf, LeafPlaces& visitor) { add_place(leaf, visitor); }
void walk(const Array& leaf, ConstLeafPlaces& visitor) { add_place(leaf, visitor); }
void walk(const data::Bytes& leaf, ConstLeafPlaces& visitor) { add_place(leaf, visitor); }

data::Element collect_leaves(const ConstLeafPlaces& tree) {
  std::vector<std::pair<std::string, data::Value>> leaves;
  for (std::size_t i = 0; i < tree.places.size(); ++i) {
    std::visit(
        [&](const auto* leaf) {
          if (leaf->defined()) leaves.emplace_back(tree.paths[i], *leaf);
        },
        tree.places[i]);
  }
  return data::Element::named(std::move(leaves));
}

void place_leaves(const data::Element& element, const LeafPlaces& tree) {
  std::vector<std::size_t> targets;
  for (std::size_t i = 0; i < element.size(); ++i)
    targets.push_back(
        static_cast<std::size_t>(std::ranges::find(tree.paths, element.path(i)) - tree.paths.begin()));
  const bool tree_has_names = std::ranges::any_of(tree.paths, [](const std::string& path) {
    return path.find_first_not_of("0123456789.") != std::string::npos;
  });
  const bool by_name = element.has_names() && tree_has_names;
  if (!by_name) std::iota(targets.begin(), targets.end(), 0);
  // A struct may have fields to spare, as Examples has its mask.
  if (std::ranges::any_of(targets, [&](std::size_t target) { return target >= tree.places.size(); }) ||
      (!tree_has_names && element.size() != tree.places.size())) {
    fail("the element {} does not fit a tree of {} leaves{}. Ask for a type that has its leaves.",
         to_string(element), tree.places.size(),
         tree_has_names ? " named " + join(tree.paths, std::identity()) : "");
  }
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (Array* const* array = std::get_if<Array*>(&tree.places[targets[i]])) {
      **array = element.array(i);
    } else {
      *std::get<data::Bytes*>(tree.places[targets[i]]) = element.bytes(i);
    }
  }
}

}  // namespace detail
}  // namespace shoal
