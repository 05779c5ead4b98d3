// Makes a link of a chain from a function of vectors.

#if defined(SHOAL_CPU_CHAIN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_CHAIN_INL_H
#undef SHOAL_CPU_CHAIN_INL_H
#else
#define SHOAL_CPU_CHAIN_INL_H
#endif

#include <array>
#include <type_traits>
#include <utility>

#include "backend/cpu/chain.h"
#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<float> d;
using V = hn::Vec<decltype(d)>;

HWY_INLINE V all(double value) { return hn::Set(d, static_cast<float>(value)); }

struct Parameter {
  V value;
  V complement;
};
using P = const Parameter&;

/// A link's turn on the elements of the tiles from `first` on.
template <class Lanes, class... Vectors>
using LinkFunction = void (*)(const Link* link, std::byte* const* tiles, std::int64_t first, Lanes lanes,
                              Vectors... held);

template <class Lanes, class... Vectors>
HWY_INLINE void enter(const Link* link, std::byte* const* tiles, std::int64_t first, Lanes lanes,
                      Vectors... held) {
  const auto code = std::is_same_v<Lanes, AllLanes> ? link->code.block : link->code.rest;
  reinterpret_cast<LinkFunction<Lanes, Vectors...>>(code)(link, tiles, first, lanes, held...);
}

HWY_INLINE float* operand_of(const Link& link, std::size_t index, std::byte* const* tiles,
                             std::int64_t first) {
  return reinterpret_cast<float*>(tiles[link.slots[index]]) + (first & link.advances[index]);
}

/// An `Action` is made from the link, and gives what each vector becomes.
template <class Action, class Lanes, class... Vectors>
void run_link(const Link* link, std::byte* const* tiles, std::int64_t first, Lanes lanes, Vectors... held) {
  const Action action(*link, tiles, first);
  std::int64_t offset = 0;
  ((held = action(held, offset, lanes), offset += kLanes), ...);
  enter(link + 1, tiles, first, lanes, held...);
}

/// A block has eight vectors, which is as many as x86-64 and Arm pass in registers.
inline constexpr std::int64_t kBlockElements = 8 * kLanes;

template <class Action>
LinkCode code_of() {
  return {reinterpret_cast<void (*)()>(&run_link<Action, AllLanes, V, V, V, V, V, V, V, V>),
          reinterpret_cast<void (*)()>(&run_link<Action, FirstLanes, V>)};
}

/// Operand number `kHeld` of `kFunction` is in the registers, and the others are loaded.
template <auto kFunction, std::size_t kHeld, class Indices>
class Apply;

template <auto kFunction, std::size_t kHeld, std::size_t... kIndices>
class Apply<kFunction, kHeld, std::index_sequence<kIndices...>> {
 public:
  HWY_INLINE Apply(const Link& link, std::byte* const* tiles, std::int64_t first)
      : parameter_{splat(link.parameter), splat(link.complement)},
        operands_{(kIndices == kHeld ? nullptr : operand_of(link, kIndices, tiles, first))...} {}

  template <class Lanes>
  HWY_INLINE V operator()(V held, std::int64_t offset, Lanes lanes) const {
    return kFunction(parameter_, (kIndices == kHeld ? held : lanes.load(operands_[kIndices] + offset))...);
  }

 private:
  Parameter parameter_;
  std::array<const float*, sizeof...(kIndices)> operands_;
};

template <auto kFunction, std::size_t kOperands>
VectorOp vector_op() {
  using Indices = std::make_index_sequence<kOperands>;
  return {code_of<Apply<kFunction, 0, Indices>>(),
          code_of<Apply<kFunction, kOperands == 1 ? 0 : 1, Indices>>()};
}

using NamedVectorOp = std::pair<std::string_view, VectorOp (*)()>;

template <std::size_t kCount>
std::optional<VectorOp> find_among(const std::array<NamedVectorOp, kCount>& ops, std::string_view name) {
  const auto found = std::ranges::find(ops, name, &NamedVectorOp::first);
  return found != ops.end() ? std::optional(found->second()) : std::nullopt;
}

}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
