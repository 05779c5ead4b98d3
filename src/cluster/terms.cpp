#include "cluster/terms.h"

namespace shoal::detail {

void Terms::begin(std::uint64_t generation, Electorate electorate, HostCounts doubtful) {
  terms_.push_back({generation, std::move(electorate), std::move(doubtful)});
}

void Terms::end_before(std::uint64_t generation) {
  std::erase_if(terms_, [&](const Term& term) { return term.generation < generation; });
}

void Terms::doubt(const Absentee& member) {
  for (Term& term : terms_) term.doubt(member);
}

void Terms::tick(double seconds, double patience) {
  for (Absentee& member : std::exchange(missing_, {})) {
    member.seconds += seconds;
    member.seconds > patience ? doubt(member) : miss(member);
  }
}

bool Terms::is_majority_with(const std::vector<Absentee>& more) const {
  for (Term term : terms_) {
    for (const Absentee& member : more) term.doubt(member);
    if (term.electorate.is_majority(term.doubtful)) return true;
  }
  return false;
}

}  // namespace shoal::detail
