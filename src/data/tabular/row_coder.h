#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "data/tabular/plan.h"
#include "data/tabular/survey.h"

namespace shoal::detail {

/// Applies a plan to the rows of one table. Both outlive it.
class RowCoder {
 public:
  enum class Verdict : std::uint8_t { good, bad, no_target };
  /// The rows have a target, unless they are for predicting. While `fitting`, the plan has only kinds.
  enum class Purpose : std::uint8_t { fitting, examples, predicting };

  /// Where the plan's columns are in `table`, and then its target if that is wanted. Throws if one is
  /// missing.
  static std::vector<std::size_t> places_of(const TablePlan& plan, const TableFiles& table, bool with_target);

  RowCoder(const TablePlan& plan, const TableFiles& table, const Survey& survey, Purpose purpose);

  /// Fills `codes`. A bad row throws, unless the table skips those.
  Verdict read(const TableRow& row);
  /// What was skipped and passed over so far, and how the numbers were read if that was unusual.
  [[nodiscard]] std::vector<std::string> notes() const;

  struct Binding {
    const ColumnPlan* plan;
    std::size_t place;
    Notation notation;
  };
  /// The plan's columns, then the target.
  std::vector<Binding> bindings;
  std::vector<double> codes;

 private:
  Verdict reject(const TableRow& row, std::string_view problem);
  /// Throws for a label such as NA, which may be a class or a missing value.
  void check_missing_label(const TableRow& row) const;

  const TableFiles& table_;
  Purpose purpose_;
  bool has_labels_of_words_ = false;
  std::int64_t bad_ = 0, without_target_ = 0, unseen_ = 0, far_ = 0, blank_ = 0;
  std::string first_bad_, first_unseen_, first_far_;
};

}  // namespace shoal::detail
