#include "backend/cpu/chain.h"

#include "backend/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/chain.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/chain-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

enum class Transfer : std::uint8_t { load, store, prefetch };

template <Transfer kTransfer>
class Move {
 public:
  HWY_INLINE Move(const Link& link, std::byte* const* tiles, std::int64_t first)
      : memory_(operand_of(link, 0, tiles, first)) {}

  template <class Lanes>
  HWY_INLINE V operator()(V held, std::int64_t offset, Lanes lanes) const {
    if (kTransfer == Transfer::load) return lanes.load(memory_ + offset);
    if (kTransfer == Transfer::store) lanes.store(held, memory_ + offset);
    if (kTransfer == Transfer::prefetch && offset % kLineElements == 0) prefetch_ahead(memory_ + offset);
    return held;
  }

 private:
  float* memory_;
};

template <class Lanes, class... Vectors>
void end_chain(const Link* /*link*/, std::byte* const* /*tiles*/, std::int64_t /*first*/, Lanes /*lanes*/,
               Vectors... /*held*/) {}

void run_chain(const Link* link, std::byte* const* tiles, std::int64_t count) {
  const V none = hn::Zero(d);
  std::int64_t first = 0;
  for (; first + kBlockElements <= count; first += kBlockElements)
    enter(link, tiles, first, AllLanes{}, none, none, none, none, none, none, none, none);
  for (; first < count; first += kLanes)
    enter(link, tiles, first, FirstLanes{std::min(kLanes, count - first)}, none);
}

ChainKit kit_of_chains() {
  return {code_of<Move<Transfer::load>>(),
          code_of<Move<Transfer::store>>(),
          code_of<Move<Transfer::prefetch>>(),
          {reinterpret_cast<void (*)()>(&end_chain<AllLanes, V, V, V, V, V, V, V, V>),
           reinterpret_cast<void (*)()>(&end_chain<FirstLanes, V>)},
          run_chain,
          kBlockElements};
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {

HWY_EXPORT(kit_of_chains);

ChainKit chain_kit() { return HWY_DYNAMIC_DISPATCH(kit_of_chains)(); }

}  // namespace shoal::detail::cpu
#endif
