#pragma once

#include "runtime/kernel_entry.h"

namespace shoal::detail::cuda {

class Card;

/// A kernel file registers its entries by defining objects of this type.
struct Registration {
  explicit Registration(const KernelEntry& entry);
};

/// Whether a fused loop can hold the op.
bool is_fusible(std::string_view op, const Attributes& attributes, const Types& inputs);

/// The card to ask what a library supports. The cards of a process are taken to be alike.
Card& first_card();

}  // namespace shoal::detail::cuda
