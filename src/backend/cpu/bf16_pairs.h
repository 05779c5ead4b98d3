#pragma once

#include <cstddef>
#include <cstdint>

#include "base/team.h"
#include "runtime/layout.h"

namespace shoal::detail::cpu {

/// An operand of a product, rounded to bf16 and packed two terms to a word, as bf16 dot products take them.
///
/// Term k shares its word with term k + half the depth. Unlike pairing neighbours, that needs no shuffle
/// whichever axis is contiguous, and leaves an ordinary matrix of words with half the depth.
class Bf16Pairs {
 public:
  /// `depth_axis` is one of the last two.
  Bf16Pairs(const Layout& source, int depth_axis);

  /// Of the words. It is contiguous along the same axis as the source.
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] std::size_t bytes() const;

  void pack(const Team& team, const float* source, float* words) const;

 private:
  Layout layout_;
  /// Where each run of words starts in the source.
  Layout runs_;
  std::int64_t length_, stride_;
  std::int64_t depth_, depth_stride_;
  bool runs_along_depth_;
};

}  // namespace shoal::detail::cpu
