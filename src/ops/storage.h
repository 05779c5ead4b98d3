#pragma once

// What an Array is made of.

#include <cstdint>
#include <variant>
#include <vector>

#include "base/function_ref.h"
#include "graph/graph.h"
#include "runtime/backend.h"
#include "shoal/array.h"
#include "shoal/deferred.h"

namespace shoal::detail {

/// A scalar that is known while tracing. A weak one keeps all its digits until it meets a dtype.
using Literal = std::variant<std::int64_t, double>;

/// Dense elements on one device.
struct Stored {
  Buffer data;
  DeviceImpl* device = nullptr;
};

/// The deleter of a Buffer whose memory is the user's, and so is never written.
struct Borrowed {
  void operator()(std::byte* /*elements*/) { owner.reset(); }

  std::shared_ptr<const std::byte> owner;
};

struct ShardLayout;
using ShardLayoutPtr = std::shared_ptr<const ShardLayout>;

/// One dense shard for each rank of a mesh. See ops/sharded.h.
struct Sharded {
  ShardLayoutPtr layout;
  /// Those of this process, whose ranks start at `first_rank`.
  std::vector<Stored> shards{};
  int first_rank = 0;
  /// A copy of the whole, if the other shards have been fetched from other processes.
  Array fetched{};
};

/// A value of the graph that a trace is recording.
struct Traced {
  std::uint64_t trace = 0;
  ValueId value = 0;
};

/// Elements that a function gives when they are asked for.
struct Deferred {
  struct Values;
  std::shared_ptr<Values> values;

  [[nodiscard]] const ElementReader& reader() const;
};

struct Donated {};

class ArrayImpl {
 public:
  using Storage = std::variant<Literal, Stored, Sharded, Deferred, Traced, Donated>;

  Type type;
  Storage storage;
  /// All of a sharded array, once something has needed it in one piece.
  Stored gathered{};
};

Array make_array(Type type, ArrayImpl::Storage storage);

Array make_deferred(Type type, ElementReader reader);

/// `value` converted to `dtype`, by the rules of `astype`.
Array make_literal(Literal value, DType dtype, bool weak);

inline const Type& type_of(const Array& x) { return x.impl().type; }
Types types_of(const Arrays& arrays);

/// Null unless that is how `x` is held.
template <class Kind>
const Kind* held_as(const Array& x) {
  return std::get_if<Kind>(&x.impl().storage);
}

/// Whether `x` is deferred or sharded, and so may be too large for any one device.
inline bool is_read_in_parts(const Array& x) {
  return held_as<Deferred>(x) != nullptr || held_as<Sharded>(x) != nullptr;
}

/// The elements of `x` in one piece, gathered or made if need be. Throws for a tracer or a donated array.
Stored resident(const Array& x);
/// The same where the host can read them.
Stored contents(const Array& x);

Stored copy_to(DeviceImpl& device, const Stored& source, std::size_t bytes);
/// `stored` itself if `device` can use it, and otherwise a copy there.
Stored within_reach(DeviceImpl& device, Stored stored, std::size_t bytes);

/// Copies some elements of `x`, and takes no device's memory for the rest if it is read in parts.
void read_elements(const Array& x, std::span<const ElementRun> runs, std::span<std::byte> destination);

/// Hands all bytes of `x` to `use`, in order. A deferred array is read a few megabytes at a time.
void read_in_order(const Array& x, FunctionRef<void(std::span<const std::byte>)> use);

/// The same as `read_elements` from dense elements of `width` bytes.
void copy_runs(const std::byte* elements, std::size_t width, std::span<const ElementRun> runs,
               std::span<std::byte> destination);

/// The same memory from `offset` bytes on.
Stored advanced(const Stored& stored, std::size_t offset);

/// Makes `x` and its copies let go of their memory.
void donate(const Array& x);

}  // namespace shoal::detail
