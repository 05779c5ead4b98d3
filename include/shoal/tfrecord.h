#pragma once

// Writing TFRecord files, and the tf.train.Example messages that they usually hold. See shoal/records.h to
// read.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shoal/compression.h"
#include "shoal/element.h"

namespace shoal::data {

using WriteRecord = std::function<void(std::string_view record)>;

/// Writes what `produce` passes to its argument. The file appears in one step, once it is whole and on the
/// disk.
void write_tfrecords(const std::filesystem::path& file,
                     const std::function<void(const WriteRecord&)>& produce,
                     Compression compression = Compression::automatic);

/// A list of one kind, or of none.
using TfFeature =
    std::variant<std::monostate, std::vector<std::string>, std::vector<float>, std::vector<std::int64_t>>;
using TfExample = std::map<std::string, TfFeature>;

std::string encode_example(const TfExample& example);
/// Throws DataLoss if `record` is no tf.train.Example.
TfExample decode_example(std::string_view record);

struct FeatureSpec {
  /// f32, i64 or `kBytes`.
  ValueType type;
  /// A first extent of -1 takes lists of any length, and pads them to the longest in the batch.
  Shape shape{};
  /// One number or string, which fills a missing feature and pads. Without it, a fixed shape is required.
  std::optional<Value> fallback{};
};

/// One leaf per feature under its name, with the shape of `records` and then its own. `records` is as for
/// `decode_csv`. Features that are not asked for are passed over.
Element parse_example(const Element& records, const std::map<std::string, FeatureSpec>& features);

}  // namespace shoal::data
