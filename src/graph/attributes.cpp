#include "graph/attributes.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "base/fail.h"

namespace shoal::detail {
namespace {

template <class T>
const T& get(const Attributes& attributes, std::string_view name) {
  const T* value = std::get_if<T>(attributes.find(name));
  if (value == nullptr)
    fail("the graph is malformed: attribute \"{}\" is missing or has the wrong type.", name);
  return *value;
}

bool identical(const Attributes::Entry& a, const Attributes::Entry& b) {
  const double* left = std::get_if<double>(&a.second);
  const double* right = std::get_if<double>(&b.second);
  if (left == nullptr || right == nullptr) return a == b;
  return a.first == b.first && std::bit_cast<std::uint64_t>(*left) == std::bit_cast<std::uint64_t>(*right);
}

struct AttributeHash {
  std::size_t operator()(const Blob& blob) const { return (*this)(blob.data); }
  std::size_t operator()(const Shape& values) const {
    std::size_t hash = 0;
    for (const std::int64_t value : values) hash = combine_hash(hash, static_cast<std::size_t>(value));
    return hash;
  }
  template <class T>
  std::size_t operator()(const T& value) const {
    return std::hash<T>{}(value);
  }
};

}  // namespace

const Attribute* Attributes::find(std::string_view name) const {
  const auto entry = std::ranges::find(entries_, name, &Entry::first);
  return entry == entries_.end() ? nullptr : &entry->second;
}

bool Attributes::flag(std::string_view name) const { return get<bool>(*this, name); }
std::int64_t Attributes::integer(std::string_view name) const { return get<std::int64_t>(*this, name); }
double Attributes::number(std::string_view name) const { return get<double>(*this, name); }
DType Attributes::dtype(std::string_view name) const { return get<DType>(*this, name); }
const std::string& Attributes::text(std::string_view name) const { return get<std::string>(*this, name); }
const Shape& Attributes::integers(std::string_view name) const { return get<Shape>(*this, name); }
const Blob& Attributes::blob(std::string_view name) const { return get<Blob>(*this, name); }
const GraphPtr& Attributes::graph(std::string_view name) const { return get<GraphPtr>(*this, name); }

Attributes Attributes::with(std::string_view name, Attribute value) const {
  Attributes copy = *this;
  const auto entry = std::ranges::find(copy.entries_, name, &Entry::first);
  if (entry == copy.entries_.end()) {
    copy.entries_.emplace_back(name, std::move(value));
  } else {
    entry->second = std::move(value);
  }
  return copy;
}

bool operator==(const Attributes& a, const Attributes& b) {
  return std::ranges::equal(a.entries_, b.entries_, identical);
}

std::size_t Attributes::hash() const {
  std::size_t hash = 0;
  for (const auto& [name, value] : entries_) hash = combine_hash(hash, std::visit(AttributeHash{}, value));
  return hash;
}

}  // namespace shoal::detail
