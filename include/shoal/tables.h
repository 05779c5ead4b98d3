#pragma once

// From CSV tables, as people save them, to a model's inputs.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/data.h"

namespace shoal::detail {
struct TablePlan;
}

namespace shoal::data {

enum class DateOrder : std::uint8_t { unknown, day_first, month_first, year_first };
enum class Task : std::uint8_t { automatic, classification, regression };

/// How a file is written. What is left at 0 or empty is found from the file. Where that is ambiguous, it is
/// as in the table that a Preparation was made from, or else an error.
struct TableFormat {
  char separator = 0;
  /// '.' or ','.
  char decimal = 0;
  DateOrder date_order = DateOrder::unknown;
  /// Any name that iconv knows, for files without a byte-order mark. Default: UTF-8.
  std::string encoding{};
  /// Counted from 1.
  std::int64_t header_line = 0;
  bool skip_bad_rows = false;
  /// Further cells that mean a missing value, such as "unknown" or "-999". Numbers match by their value.
  std::vector<std::string> missing{};
  /// Cells that are categories although they look missing, such as "NA" for North America.
  std::vector<std::string> not_missing{};
  /// Whether the first row is data. The columns are then named "1", "2" and so on.
  bool no_header = false;
  ProgressLog progress{};
};

/// What was learnt from a table's training rows, to turn any row into features. Immutable, and cheap to copy.
/// Columns are matched by name, whatever the letter case, spaces and underscores, unless only those tell
/// two apart. It remembers how its table was written: see TableFormat.
class Preparation {
 public:
  /// Throws DataLoss if the text is not from `to_json`.
  static Preparation from_json(std::string_view text);
  [[nodiscard]] std::string to_json() const;

  /// Gives the features of each of `parts`, side by side, and has the target of the first.
  static Preparation join(const std::vector<Preparation>& parts);

  /// The same, but it also remembers what `format` sets.
  [[nodiscard]] Preparation with_format(const TableFormat& format) const;

  /// The columns that features come from, as their names are matched, and sorted.
  [[nodiscard]] std::vector<std::string> columns() const;
  [[nodiscard]] bool predicts(std::string_view column) const;
  [[nodiscard]] std::int64_t feature_count() const;
  /// See `TableOptions::embeds`. The last features are whole numbers, each below its entry here.
  [[nodiscard]] std::vector<std::int64_t> embeddings() const;
  /// In the order of the model's outputs. Empty for a regression, which has one output.
  [[nodiscard]] const std::vector<std::string>& labels() const;
  /// The class with the most training rows.
  [[nodiscard]] std::int64_t commonest_class() const;
  /// A regression's output or target in the units of the table. 0 is the mean of the training rows.
  [[nodiscard]] double to_value(double output) const;

  /// f32 [rows, features] from cells by column name, with decimal points. Dates are ISO's, or as in the
  /// table. An empty cell is a missing value. A missing column or a cell that cannot be read throws, naming
  /// the row and the column. `warnings` gets the first few cells that lie far outside the training rows.
  [[nodiscard]] Array features(const std::vector<std::map<std::string, std::string>>& rows,
                               std::vector<std::string>* warnings = nullptr) const;

  explicit Preparation(std::shared_ptr<const detail::TablePlan> plan) : plan_(std::move(plan)) {}
  [[nodiscard]] const detail::TablePlan& plan() const { return *plan_; }

 private:
  std::shared_ptr<const detail::TablePlan> plan_;
};

struct TableOptions {
  std::string target{};
  Task task = Task::automatic;
  /// A column that is no feature, and that `read_features` passes on.
  std::string id{};
  /// Columns to leave out, or to use as that kind whatever they look like.
  std::vector<std::string> ignore{}, numeric{}, categorical{};
  /// By label, with 1 for the others; or so that every class weighs the same.
  std::map<std::string, double> class_weights{};
  bool balance_classes = false;
  Holdout holdout{};
  TableFormat format{};
  /// Set it for a model with embeddings. A column of more than 256 categories then gives one feature, the
  /// number of its category. Otherwise its 256 commonest get a feature each.
  bool embeds = false;
};

struct PreparedTable {
  Preparation preparation;
  /// f32 features; i32 classes or standardised f32 values [n, 1]; and class weights as the mask, if there are
  /// any. Either may be empty. Their rows are in a scratch file if they are many, so memory does not grow
  /// with the table.
  Source<Examples> training, validation;
  /// What was found and decided, a sentence each.
  std::vector<std::string> notes;
};

/// `files` are files, pipes, shell patterns, or folders of .csv and .tsv files. Any may be gzip.
PreparedTable prepare_table(const Paths& files, const TableOptions& options);
/// Other rows, through a preparation that exists.
PreparedTable prepare_table(const Paths& files, const Preparation& preparation, const Holdout& holdout,
                            const TableFormat& format = {});

struct FeatureRows {
  Array features;
  /// The ID column's name as the file writes it, and its cells. Both are empty if there is none.
  std::string id_name;
  std::vector<std::string> ids;
  /// True for a row whose features mean nothing: a bad one that `skip_bad_rows` lets pass, or that holds
  /// sums.
  std::vector<bool> skipped;
};

/// Passes every row to `take`, in order and up to `batch` at a time, once all are known to be readable. No
/// target is needed. An empty `id` takes the one from training, if the file has it. Returns notes as
/// `prepare_table` does.
std::vector<std::string> read_features(const Paths& files, const Preparation& preparation, std::int64_t batch,
                                       const std::function<void(const FeatureRows&)>& take,
                                       const std::string& id = {}, const TableFormat& format = {});

/// Users' text as a CSV cell that a spreadsheet shows as it is, and never runs as a formula.
std::string csv_cell(std::string_view text);

}  // namespace shoal::data
