#pragma once

#include <vector>

#include "shoal/ensemble.h"

namespace shoal::detail {

/// Members as one graph, with each one's weights and ops on its site. Safe on several threads at once.
class PlacedMembers {
 public:
  /// `members` are aligned, and take `sites` in turn. Their weights are in place when it returns.
  PlacedMembers(const std::vector<serve::Member>& members, const std::vector<serve::Site>& sites,
                serve::Combine how, const WaitLimit& limit, const distributed::Security& security = {});

  serve::Prediction operator()(const Array& inputs, const WaitLimit& limit) const;

 private:
  struct Handles {
    Array inputs;
    Arrays weights;
    /// Each member's, and then their combination unless that is the only member's.
    Arrays outputs;
    SHOAL_FIELDS(inputs, weights, outputs)
  };

  static Handles build(const std::vector<serve::Member>& members, const std::vector<serve::Site>& sites,
                       serve::Combine how);

  std::ptrdiff_t count_;
  flow::Graph<Handles> graph_;
  flow::Session session_;
};

}  // namespace shoal::detail
