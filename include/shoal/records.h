#pragma once

// Files of records: reading them into datasets and from queues of file names, and decoding CSV.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "shoal/compression.h"
#include "shoal/dataset.h"
#include "shoal/queue.h"

namespace shoal::data {

/// Without their "\n" or "\r\n", and without a UTF-8 byte-order mark.
struct TextLines {
  std::int64_t skip_header_lines = 0;
};

/// Lines, except that a quoted cell may hold line ends, and that empty lines are passed over.
struct CsvRecords {
  bool header = true;
  char separator = ',';
};

struct FixedLengthRecords {
  std::int64_t record_bytes = 0;
  std::int64_t header_bytes = 0, footer_bytes = 0;
  /// Name it if the first record may begin as gzip does.
  Compression compression = Compression::automatic;
};

/// Both checksums of every record are verified.
struct TfRecords {
  Compression compression = Compression::automatic;
};

/// One record per file, such as an image.
struct WholeFiles {};

/// Files of any of them may be gzip. A file that is cut short or damaged throws DataLoss, with the offset.
using RecordFormat = std::variant<TextLines, CsvRecords, FixedLengthRecords, TfRecords, WholeFiles>;

/// The records of the files that a shell pattern matches, in order, as byte strings. After an error it goes
/// on with the next file.
Dataset read_records(std::string_view pattern, const RecordFormat& format);
/// The same as (key, value). A key is "file:line", "file:N" for the Nth binary record, or a whole file's
/// name.
Dataset read_keyed_records(std::string_view pattern, const RecordFormat& format);

/// Reads the files whose names it takes from a queue. A handle: copies share the position, and threads take
/// turns.
class Reader {
 public:
  /// `locate` turns a name from the queue into a path, or throws to refuse it.
  explicit Reader(RecordFormat format, std::function<std::string(const std::string& name)> locate = {});

  /// The next record as (key, value). Throws OutOfRange once `files` is closed and all are read.
  [[nodiscard]] Element read(const Queue& files, const WaitLimit& limit = {}) const;
  /// From 1 to `count` records of one file, as a batch.
  [[nodiscard]] Element read_up_to(const Queue& files, std::int64_t count, const WaitLimit& limit = {}) const;

  [[nodiscard]] std::int64_t records_produced() const;
  [[nodiscard]] std::int64_t files_completed() const;
  /// Drops the open file and both counts.
  void reset(const WaitLimit& limit = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// One entry of TensorFlow's `record_defaults`: a value for empty cells, which also gives the column's type,
/// or only a type if the column is required. The types are i32, i64, f32, f64 and byte strings.
struct CsvColumn {
  CsvColumn(DType required) : type(required) {}
  CsvColumn(BytesType required) : type(required) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  CsvColumn(Number value) : type(dtype_of<Number>()), fallback(Array(std::vector{value}, {})) {}
  CsvColumn(std::string value) : type(kBytes), fallback(Bytes(std::move(value))) {}
  CsvColumn(const char* value) : CsvColumn(std::string(value)) {}

  ValueType type;
  std::optional<Value> fallback{};
};

struct CsvOptions {
  /// One character.
  std::string field_delim = ",";
  bool use_quote_delim = true;
  /// A cell that equals this is empty.
  std::string na_value{};
  /// The cells to decode, rising from 0, one per column. With none, a record has exactly one cell per column.
  std::vector<std::int64_t> select_cols{};
};

/// One leaf per column, each of the shape of `records`; decoding a batch is far faster than one at a time.
/// `records` is byte strings, or (key, value), which lets an error name the file and the line.
Element decode_csv(const Element& records, const std::vector<CsvColumn>& columns,
                   const CsvOptions& options = {});

/// The bytes of equally long records as little-endian numbers, along a new last axis.
Array decode_raw(const Bytes& records, DType dtype = DType::u8);

}  // namespace shoal::data
