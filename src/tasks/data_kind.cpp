#include "tasks/data_kind.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "io/input_files.h"

namespace shoal::tasks {
namespace {

/// The name of the first flag for tables that is set, or null.
const char* first_table_flag(const TableSettings& settings, bool but_encoding) {
  for (const auto& row : table_settings().rows()) {
    if (row.get(settings) != row.get({}) && !(but_encoding && row.name == "encoding"))
      return row.name.c_str();
  }
  return nullptr;
}

}  // namespace

bool has_extension(std::string_view path, std::initializer_list<std::string_view> extensions) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::any_of(extensions, [&](std::string_view extension) {
    return path.size() >= extension.size() &&
           std::ranges::equal(path.substr(path.size() - extension.size()), extension, {}, lower);
  });
}

std::string lines_of(const std::vector<std::string>& notes, std::string_view before, std::string_view after) {
  std::string text;
  for (const std::string& note : notes) text.append(before).append(note).append(after);
  return text;
}

std::vector<std::filesystem::path> numpy_files(const Paths& paths) {
  std::vector<std::filesystem::path> files =
      detail::list_files(paths, [](const std::filesystem::path& folder) {
        std::vector<std::filesystem::path> entries = detail::entries_of(folder);
        std::erase_if(entries,
                      [](const auto& entry) { return !has_extension(entry.string(), {".npy", ".npz"}); });
        return entries;
      });
  if (files.empty())
    fail("{} holds nothing that this model reads. Name a file, or a folder that does.", paths.name());
  return files;
}

std::vector<std::string> class_columns(const std::vector<std::string>& labels) {
  std::vector<std::string> columns{"prediction", "probability"};
  for (const std::string& label : labels) columns.push_back("probability_" + label);
  return columns;
}

void add_class_cells(std::vector<Setting>& cells, const std::vector<std::string>& labels,
                     std::span<const float> probabilities) {
  const auto best = std::ranges::max_element(probabilities);
  cells.insert(cells.end(), {labels[best - probabilities.begin()], double{*best}});
  for (const double probability : probabilities) cells.emplace_back(probability);
}

const DataKind& kind_to_train(const RunSettings& settings, const SavedModel& model) {
  const ReadingSettings& input = settings.reading;
  const bool text = model.spec.reads_text();
  const bool table =
      !text && (!input.table.target.empty() || model.data_notes.contains(kTableKey) ||
                has_extension(settings.data.entries.at(0), {".csv", ".tsv", ".csv.gz", ".tsv.gz", ".xlsx"}));
  if (const char* flag = first_table_flag(input.table, text); flag != nullptr && !table)
    fail("--{} is for tables. Leave it out, or train mlp on a table with --target COLUMN.", flag);
  if (const char* flag = !input.image_size.empty()   ? "image-size"
                         : !settings.augment.empty() ? "augment"
                         : input.skip_bad_images     ? "skip-bad-images"
                                                     : nullptr;
      flag != nullptr && (text || table))
    fail("--{} is for images. Leave it out.", flag);
  if (text && input.validation_share)
    fail("a tenth of a text or of its prompts validates. Leave out --val-share, or pass --val-data.");
  return table ? table_kind() : kind_of(model);
}

const DataKind& kind_of(const SavedModel& model) {
  if (model.traced) return traced_kind();
  return model.spec.reads_text()                ? text_kind()
         : model.data_notes.contains(kTableKey) ? table_kind()
                                                : image_kind();
}

bool classifies(const SavedModel& model) { return model.spec.reads_text() || !model.labels().empty(); }

EvaluationOptions scoring_options(const SavedModel& model, std::vector<Device> devices,
                                  const WaitLimit& wait) {
  return {2 * model.efficient_examples(), std::move(devices), wait};
}

}  // namespace shoal::tasks
