#include "data/pipeline/stacking.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "ops/storage.h"
#include "shoal/dataset.h"

namespace shoal::detail {
namespace {

using data::Bytes;
using data::Element;
using data::Value;

std::size_t count_of(std::span<const std::int64_t> shape) {
  std::size_t count = 1;
  for (const std::int64_t extent : shape) count *= static_cast<std::size_t>(extent);
  return count;
}

/// Copies a dense block into the corner of a larger one. An element is `width` Ts long.
template <class T>
void copy_block(const T* from, std::span<const std::int64_t> shape, T* to, std::span<const std::int64_t> room,
                std::size_t width) {
  if (shape.size() <= 1 || std::ranges::equal(shape.subspan(1), room.subspan(1))) {
    std::copy_n(from, count_of(shape) * width, to);
    return;
  }
  for (std::int64_t row = 0; row < shape[0]; ++row) {
    copy_block(from + row * count_of(shape.subspan(1)) * width, shape.subspan(1),
               to + row * count_of(room.subspan(1)) * width, room.subspan(1), width);
  }
}

/// The shape of one row of the batch.
Shape room_for(std::string_view caller, std::span<const Element> elements, std::size_t leaf,
               const data::PaddingOptions* padding) {
  const Shape& first = shape_of(elements.front().values()[leaf]);
  Shape room = first;
  for (const Element& element : elements) {
    const Shape& shape = shape_of(element.values()[leaf]);
    if (shape == room) continue;
    if (padding == nullptr || shape.size() != room.size()) {
      fail("{}: leaf {} has shape {} in one element and {} in another. {}.", caller, element.path(leaf),
           to_string(first), to_string(shape),
           shape.size() == room.size() ? "Make them equal, or pad them" : "Give them one rank");
    }
    std::ranges::transform(room, shape, room.begin(), [](auto a, auto b) { return std::max(a, b); });
  }
  if (padding == nullptr || padding->shapes.empty()) return room;
  const Shape& wanted = padding->shapes[leaf];
  for (std::size_t axis = 0; axis < room.size(); ++axis) {
    if (wanted[axis] < 0) continue;
    if (wanted[axis] < room[axis]) {
      fail<DataLoss>(
          "{}: padding leaf {} to {} would cut it, since it is {} long on axis {}. Pad to more, or to -1.",
          caller, elements.front().path(leaf), to_string(wanted), room[axis], axis);
    }
    room[axis] = wanted[axis];
  }
  return room;
}

Bytes stack_strings(std::span<const Element> elements, std::size_t leaf, Shape shape, const Value* filler) {
  const std::span<const std::int64_t> room = std::span(shape).subspan(1);
  std::vector<std::string_view> strings(static_cast<std::size_t>(element_count(shape)),
                                        filler != nullptr ? std::get<Bytes>(*filler).item() : "");
  std::vector<std::string_view> own;
  for (std::size_t i = 0; i < elements.size(); ++i) {
    const Bytes& bytes = elements[i].bytes(leaf);
    own.resize(count_of(bytes.shape()));
    for (std::size_t j = 0; j < own.size(); ++j) own[j] = bytes.at(static_cast<std::int64_t>(j));
    copy_block(own.data(), bytes.shape(), strings.data() + i * count_of(room), room, 1);
  }
  return {strings, std::move(shape)};
}

Array stack_arrays(std::span<const Element> elements, std::size_t leaf, Shape shape, const Value* filler) {
  const Array& first = elements.front().array(leaf);
  Type type{first.dtype(), std::move(shape)};
  const std::span<const std::int64_t> room = std::span(type.shape).subspan(1);
  const std::size_t width = size_of(type.dtype);
  const std::size_t row_bytes = count_of(room) * width;
  std::array<std::byte, sizeof(double)> blank{};
  if (filler != nullptr) std::get<Array>(*filler).read(type.dtype, std::span(blank).first(width));

  DeviceImpl* device = contents(first).device;
  Buffer buffer = device->allocate(type.bytes());
  for (std::size_t i = 0; i < elements.size(); ++i) {
    const Array& array = elements[i].array(leaf);
    std::byte* row = buffer.get() + i * row_bytes;
    if (!std::ranges::equal(array.shape(), room)) {
      for (std::size_t at = 0; at < row_bytes; at += width) std::memcpy(row + at, blank.data(), width);
    }
    copy_block(contents(array).data.get(), array.shape(), row, room, width);
  }
  return make_array(std::move(type), Stored{std::move(buffer), device});
}

Value row_of_value(const Value& value, std::int64_t row) {
  Shape shape(shape_of(value).begin() + 1, shape_of(value).end());
  const std::int64_t count = element_count(shape);
  if (const auto* bytes = std::get_if<Bytes>(&value)) {
    std::vector<std::string_view> strings;
    for (std::int64_t i = 0; i < count; ++i) strings.push_back(bytes->at(row * count + i));
    return Bytes(strings, std::move(shape));
  }
  const Stored whole = contents(std::get<Array>(value));
  Type type{std::get<Array>(value).dtype(), std::move(shape)};
  Buffer buffer = whole.device->allocate(type.bytes());
  std::copy_n(whole.data.get() + row * type.bytes(), type.bytes(), buffer.get());
  return make_array(std::move(type), Stored{std::move(buffer), whole.device});
}

}  // namespace

std::string_view type_name(const data::ValueType& type) {
  return std::holds_alternative<DType>(type) ? name_of(std::get<DType>(type)) : "bytes";
}

void check_alike(std::string_view caller, const Element& first, const Element& other) {
  const auto type = [](const Value& value) { return data::type_of(value); };
  if (first.same_paths(other) && std::ranges::equal(first.values(), other.values(), {}, type, type)) return;
  fail("{}: one element is {} and another {}. Give all the same leaves and types.", caller, to_string(first),
       to_string(other));
}

void check_padding(std::string_view caller, const data::PaddingOptions& padding, const Element& element) {
  const auto same_rank = [](const Shape& shape, const Value& value) {
    return shape.size() == shape_of(value).size();
  };
  if (!padding.shapes.empty() && !std::ranges::equal(padding.shapes, element.values(), same_rank)) {
    fail("{}: the padded shapes do not fit the element {}. Give one for each leaf, of its rank.", caller,
         to_string(element));
  }
  const auto can_fill = [](const Value& filler, const Value& value) {
    return filler.index() == value.index() && shape_of(filler).empty();
  };
  if (!padding.values.empty() && !std::ranges::equal(padding.values, element.values(), can_fill)) {
    fail("{}: the padding values do not fit the element {}. Give one number or string for each leaf.", caller,
         to_string(element));
  }
}

Element stack_elements(std::string_view caller, std::span<const Element> elements,
                       const data::PaddingOptions* padding) {
  const Element& first = elements.front();
  for (const Element& element : elements) check_alike(caller, first, element);
  if (padding != nullptr) check_padding(caller, *padding, first);
  std::vector<Value> values;
  for (std::size_t leaf = 0; leaf < first.size(); ++leaf) {
    Shape shape = room_for(caller, elements, leaf, padding);
    shape.insert(shape.begin(), std::ssize(elements));
    const Value* filler = padding != nullptr && !padding->values.empty() ? &padding->values[leaf] : nullptr;
    if (std::holds_alternative<Bytes>(first.values()[leaf])) {
      values.emplace_back(stack_strings(elements, leaf, std::move(shape), filler));
    } else {
      values.emplace_back(stack_arrays(elements, leaf, std::move(shape), filler));
    }
  }
  return first.with_values(std::move(values));
}

std::int64_t count_rows(std::string_view caller, const Element& batch) {
  const auto fits = [&](const Value& value) {
    return !shape_of(value).empty() && shape_of(value).front() == shape_of(batch.values().front()).front();
  };
  if (batch.size() == 0 || !std::ranges::all_of(batch.values(), fits)) {
    fail("{}: the element is {}. Give every leaf a first axis, all of one length.", caller, to_string(batch));
  }
  return shape_of(batch.values().front()).front();
}

Element row_of(const Element& batch, std::int64_t row) {
  std::vector<Value> values;
  values.reserve(batch.size());
  for (const Value& value : batch.values()) values.push_back(row_of_value(value, row));
  return batch.with_values(std::move(values));
}

Element contiguous(const Element& element) {
  std::vector<Value> values = element.values();
  for (Value& value : values) {
    if (auto* array = std::get_if<Array>(&value)) *array = make_array(type_of(*array), contents(*array));
  }
  return element.with_values(std::move(values));
}

}  // namespace shoal::detail
