// Tables for the tasks.

#include <algorithm>

#include <fmt/format.h>

#include "io/json.h"
#include "shoal/model_family.h"
#include "tasks/data_kind.h"
#include "tasks/holdout.h"
#include "tasks/predictor.h"

namespace shoal::tasks {
namespace {

template <class Value>
Value choose(const char* flag, const std::string& text,
             std::initializer_list<std::pair<std::string_view, Value>> choices) {
  if (text.empty()) return Value();
  std::vector<std::string_view> names;
  for (const auto& [name, value] : choices) {
    if (name == text) return value;
    names.push_back(name);
  }
  fail("{} is \"{}\". Choose from: {}", flag, text, fmt::join(names, " "));
}

data::TableFormat format_of(const TableSpelling& spelling, const Log& log) {
  using data::DateOrder;
  return {
      .separator =
          spelling.separator.size() == 1
              ? spelling.separator.front()
              : choose<char>(
                    "--separator", spelling.separator,
                    {{"comma", ','}, {"semicolon", ';'}, {"tab", '\t'}, {"\\t", '\t'}, {"space", ' '}}),
      .decimal = choose<char>("--decimal", spelling.decimal,
                              {{"point", '.'}, {"comma", ','}, {".", '.'}, {",", ','}}),
      .date_order = choose<DateOrder>(
          "--date-order", spelling.date_order,
          {{"dmy", DateOrder::day_first}, {"mdy", DateOrder::month_first}, {"ymd", DateOrder::year_first}}),
      .encoding = spelling.encoding,
      .header_line = spelling.header_line,
      .skip_bad_rows = spelling.skip_bad_rows,
      .missing = spelling.missing,
      .not_missing = spelling.not_missing,
      .no_header = spelling.no_header,
      .progress = log};
}

data::TableOptions options_of(const RunSettings& settings, const SavedModel& model) {
  const TableSettings& input = settings.reading.table;
  data::TableOptions options{
      .target = input.target,
      .task = choose<data::Task>(
          "--task", input.task,
          {{"classification", data::Task::classification}, {"regression", data::Task::regression}}),
      .id = input.id,
      .ignore = input.ignore,
      .numeric = input.numeric,
      .categorical = input.categorical,
      .balance_classes = input.class_weights == std::vector<std::string>{"balanced"},
      .holdout = holdout_of(settings, model),
      .format = format_of(input.spelling, settings.trainer.log),
      .embeds = std::ranges::count(models::find_family(model.spec.kind).sizes, "embeddings") > 0};
  if (options.balance_classes) return options;
  for (const std::string& entry : input.class_weights) {
    const std::size_t mark = entry.rfind('=');
    if (mark == std::string::npos)
      fail("--class-weights: \"{}\" has no weight. Write yes=5,no=1, or: balanced", entry);
    parse_setting({entry.substr(mark + 1), "--class-weights"}, options.class_weights[entry.substr(0, mark)]);
  }
  return options;
}

data::Preparation preparation_of(const SavedModel& model) {
  data::Preparation preparation = data::Preparation::from_json(model.data_notes.at(kTableKey));
  if (model.spec.input != Shape{preparation.feature_count()} ||
      model.spec.embeddings != preparation.embeddings() ||
      model.spec.outputs != std::max<std::int64_t>(1, std::ssize(preparation.labels()))) {
    fail("the model's sizes do not match its preparation of tables. Restore it from a copy.");
  }
  return preparation;
}

/// That of the run to go on with, if it is of version 1. Any later one is made anew, to the same result.
std::optional<data::Preparation> earlier_preparation(const RunSettings& settings) {
  if (!settings.earlier || !settings.earlier->contains(kTableKey)) return std::nullopt;
  const std::string& json = settings.earlier->at(kTableKey);
  return detail::parse_object(json, "the run's preparation of tables", "Restore the run from a copy.")
                     .value("version", nlohmann::json()) == 1
             ? std::optional(data::Preparation::from_json(json))
             : std::nullopt;
}

std::vector<std::string> prediction_columns(const data::Preparation& preparation,
                                            const data::FeatureRows& rows) {
  std::vector<std::string> columns{"prediction"};
  if (!preparation.labels().empty()) columns = class_columns(preparation.labels());
  if (!rows.id_name.empty()) columns.insert(columns.begin(), rows.id_name);
  return columns;
}

void add_prediction(std::vector<Setting>& cells, const data::Preparation& preparation,
                    std::span<const float> outputs) {
  if (!preparation.labels().empty()) return add_class_cells(cells, preparation.labels(), outputs);
  cells.emplace_back(preparation.to_value(outputs.front()));
}

class TableKind final : public DataKind {
  TrainingData read_training(const RunSettings& settings, SavedModel& model) const override {
    if (models::find_family(model.spec.kind).inputs == models::Inputs::images)
      fail("a {} learns from images. Train mlp or linear on a table.", model.spec.kind);
    if (settings.classes != 0) fail("--classes is for images: a table's come from its target. Leave it out.");
    const data::TableOptions options = options_of(settings, model);
    const bool inherited = model.data_notes.contains(kTableKey);
    const ReadingSettings& input = settings.reading;
    const TableSettings& columns = input.table;
    if (inherited &&
        !(columns.task.empty() && columns.id.empty() && columns.ignore.empty() && columns.numeric.empty() &&
          columns.categorical.empty() && columns.class_weights.empty()))
      fail("--init brings its own choice of columns, task and class weights. Leave those flags out.");
    std::optional<data::Preparation> known = earlier_preparation(settings);
    if (!known && inherited) known = preparation_of(model).with_format(options.format);
    data::PreparedTable table =
        known ? data::prepare_table(settings.data, *known, options.holdout, options.format)
              : data::prepare_table(settings.data, options);
    if (!columns.target.empty() && !table.preparation.predicts(columns.target))
      fail("--init predicts another column than \"{}\". Leave out --target or --init.", columns.target);
    if (!input.validation_data.empty()) {
      const data::PreparedTable other =
          data::prepare_table(input.validation_data, table.preparation, {.share = 0}, options.format);
      table.validation = other.training;
      for (const std::string& note : other.notes) table.notes.push_back("--val-data: " + note);
    }
    model.data_notes[kTableKey] = table.preparation.to_json();
    model.spec.input = {table.preparation.feature_count()};
    model.spec.embeddings = table.preparation.embeddings();
    model.spec.outputs = std::max<std::int64_t>(1, std::ssize(table.preparation.labels()));
    TrainingData data{
        table.training, table.validation,
        fmt::format("{} to train and {} to validate, with {}.{}", count_of(table.training.size, "row"),
                    count_of(table.validation.size, "row"), count_of(model.spec.input.front(), "feature"),
                    lines_of(table.notes, "\n  ", ""))};
    accept_split(data, settings, input.validation_data.empty(), model);
    return data;
  }

  [[nodiscard]] TrainingData read_parts(const EvaluateOptions& options, const SavedModel& model,
                                        const data::Holdout& holdout, const Log& log) const override {
    const data::PreparedTable table =
        data::prepare_table(options.data, preparation_of(model), holdout, format_of(options.spelling, log));
    return {table.training, table.validation, lines_of(table.notes, "", "\n")};
  }

  [[nodiscard]] serve::Signature signature(const SavedModel& model,
                                           const std::string& /*name*/) const override {
    const data::Preparation preparation = preparation_of(model);
    return {DType::f32, model.spec.input, preparation.labels(), preparation};
  }

  void predict(const PredictOptions& options, const SavedModel& model, Predictor& predictor,
               const Observer& observer) const override {
    const data::Preparation preparation = preparation_of(model);
    const auto width = static_cast<std::size_t>(model.spec.outputs);
    const auto report = [&](const data::FeatureRows& rows) {
      Predictions part{prediction_columns(preparation, rows), {}, !preparation.labels().empty()};
      const std::vector<float> outputs = predictor(rows.features).outputs.to_vector<float>();
      for (std::size_t row = 0; row < rows.skipped.size(); ++row) {
        std::vector<Setting>& cells = part.rows.emplace_back();
        if (!rows.ids.empty()) cells.emplace_back(rows.ids[row]);
        if (!rows.skipped[row])
          add_prediction(cells, preparation, std::span(outputs).subspan(row * width, width));
        cells.resize(part.columns.size(), std::string());
      }
      observer.on_predictions(part);
    };
    for (const std::string& note :
         data::read_features(options.data, preparation, predictor.batch(), report, options.id,
                             format_of(options.spelling, observer.log))) {
      observer.log(note);
    }
  }
};

}  // namespace

const DataKind& table_kind() {
  static const TableKind kind;
  return kind;
}

}  // namespace shoal::tasks
