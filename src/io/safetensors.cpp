// A safetensors file is a little-endian 64-bit length, a JSON header of that length, then the arrays' bytes.

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/numeric.h"
#include "io/array_in_file.h"
#include "ops/storage.h"
#include "shoal/weights.h"

namespace shoal {
namespace {

namespace fs = std::filesystem;
using detail::Checksum;
using detail::fail;
using detail::File;
using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "elements are stored as they are in memory");

constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kVersionKey = "shoal.version";
constexpr const char* kChecksumKey = "shoal.crc32";
constexpr const char* kVersion = "1";
/// The limit of the format's reference reader.
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;
/// The header, an array's entry, and its lists.
constexpr int kMaxHeaderDepth = 3;

constexpr std::array<std::pair<DType, std::string_view>, 9> kDTypeNames{{{DType::boolean, "BOOL"},
                                                                         {DType::u8, "U8"},
                                                                         {DType::u32, "U32"},
                                                                         {DType::i32, "I32"},
                                                                         {DType::i64, "I64"},
                                                                         {DType::bf16, "BF16"},
                                                                         {DType::f16, "F16"},
                                                                         {DType::f32, "F32"},
                                                                         {DType::f64, "F64"}}};

std::string_view stored_name(DType dtype) {
  return std::ranges::find_if(kDTypeNames, [&](const auto& entry) { return entry.first == dtype; })->second;
}

struct Entry {
  std::string name;
  DType dtype;
  Shape shape;
  /// Offsets from the end of the header.
  std::uint64_t begin = 0, end = 0;
};

/// Starts the checksum with what the header says. It covers the meaning rather than the layout, so it still
/// holds after another program has rewritten the file.
Checksum header_checksum(const Metadata& metadata, const std::vector<Entry>& entries) {
  Checksum checksum;
  for (const auto& [key, value] : metadata) {
    if (key == kChecksumKey) continue;
    checksum.add_text(key);
    checksum.add_text(value);
  }
  for (const Entry& entry : entries) {
    checksum.add_text(entry.name);
    checksum.add_text(stored_name(entry.dtype));
    checksum.add(std::as_bytes(std::span(entry.shape)));
  }
  return checksum;
}

/// Wide elements come first, which aligns every array for readers that map the file.
void sort_for_storage(std::vector<Entry>& entries) {
  std::ranges::sort(entries, [](const Entry& a, const Entry& b) {
    return size_of(a.dtype) != size_of(b.dtype) ? size_of(a.dtype) > size_of(b.dtype) : a.name < b.name;
  });
}

void write_header(File& file, const Metadata& metadata, const std::vector<Entry>& entries) {
  Json header = {{kMetadataKey, metadata}};
  for (const Entry& entry : entries) {
    header[entry.name] = {{"dtype", stored_name(entry.dtype)},
                          {"shape", entry.shape},
                          {"data_offsets", {entry.begin, entry.end}}};
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error& error) {
    fail("save_weights: names and metadata must be UTF-8: {}", error.what());
  }
  text.resize(detail::round_up(text.size(), sizeof(double)), ' ');
  const std::uint64_t length = text.size();
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(detail::bytes_of(text));
}

class Reader {
 public:
  explicit Reader(fs::path path)
      : path_(std::move(path)), file_(std::make_shared<File>(File::open_to_read(path_))) {}

  Weights read(bool deferred) {
    read_header();
    check_offsets();
    const auto version = weights_.metadata.find(kVersionKey);
    const bool ours = version != weights_.metadata.end() || weights_.metadata.contains(kChecksumKey);
    const bool known = version != weights_.metadata.end() && version->second == kVersion;

    sort_for_storage(entries_);
    Checksum checksum = header_checksum(weights_.metadata, entries_);
    for (const Entry& entry : entries_)
      weights_.arrays.emplace(entry.name,
                              deferred ? defer_array(entry, ours, checksum) : read_array(entry, checksum));
    if (ours && weights_.metadata[kChecksumKey] != checksum.hex()) damaged("its checksum does not match");
    if (ours && !known) {
      fail("{}: its format has version {}, and this Shoal reads version {}. Use a newer Shoal.",
           path_.string(), weights_.metadata[kVersionKey], kVersion);
    }
    weights_.metadata.erase(kVersionKey);
    weights_.metadata.erase(kChecksumKey);
    return std::move(weights_);
  }

 private:
  [[noreturn]] void damaged(std::string_view reason) const {
    fail<DataLoss>("{} is damaged or is not a safetensors file: {}. Restore it from a copy.", path_.string(),
                   reason);
  }

  void read_exactly(std::span<std::byte> destination) {
    if (file_->read(destination) != destination.size()) damaged("it is truncated");
  }

  void read_header() {
    std::uint64_t length = 0;
    read_exactly(std::as_writable_bytes(std::span(&length, 1)));
    if (length > kMaxHeaderBytes) damaged("its header's length is implausible");
    data_start_ = sizeof(length) + length;
    if (data_start_ > file_->size()) damaged("it is truncated");
    std::string text(length, '\0');
    read_exactly(std::as_writable_bytes(std::span(text)));

    const auto limit_depth = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
      if (depth > kMaxHeaderDepth) damaged("its header is nested too deeply");
      return true;
    };
    try {
      const Json header = Json::parse(text, limit_depth);
      if (!header.is_object()) damaged("its header is not a JSON object");
      for (const auto& item : header.items()) {
        if (item.key() != kMetadataKey) {
          entries_.push_back(parse_entry(item.key(), item.value()));
        } else if (!item.value().is_null()) {
          item.value().get_to(weights_.metadata);
        }
      }
    } catch (const Json::exception&) {
      damaged("its header is malformed");
    }
  }

  [[nodiscard]] std::uint64_t parse_count(const Json& number) const {
    if (!number.is_number_unsigned()) damaged("its header has a size that is not a whole number");
    return number.get<std::uint64_t>();
  }

  [[nodiscard]] Entry parse_entry(const std::string& name, const Json& fields) const {
    const auto dtype = fields.at("dtype").get<std::string>();
    const auto* known =
        std::ranges::find_if(kDTypeNames, [&](const auto& entry) { return entry.second == dtype; });
    if (known == kDTypeNames.end()) {
      fail<DataLoss>(
          "{}: \"{}\" has dtype {}, which Shoal lacks. Convert it to F32, BF16, F16, I32 or the like.",
          path_.string(), name, dtype);
    }
    const Json& offsets = fields.at("data_offsets");
    Entry entry{name, known->first, {}, parse_count(offsets.at(0)), parse_count(offsets.at(1))};
    std::int64_t bytes = static_cast<std::int64_t>(size_of(entry.dtype));
    bool overflow = false;
    for (const Json& extent : fields.at("shape")) {
      entry.shape.push_back(static_cast<std::int64_t>(parse_count(extent)));
      overflow =
          overflow || entry.shape.back() < 0 || __builtin_mul_overflow(bytes, entry.shape.back(), &bytes);
    }
    if (overflow || entry.end < entry.begin || std::cmp_not_equal(entry.end - entry.begin, bytes)) {
      damaged(fmt::format("the size of \"{}\" does not match its shape", name));
    }
    return entry;
  }

  /// The arrays must tile the rest of the file, which also bounds the memory that a header can ask for.
  void check_offsets() {
    std::ranges::sort(entries_, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
    std::uint64_t end = 0;
    for (const Entry& entry : entries_) {
      if (entry.begin != end)
        damaged(fmt::format("\"{}\" does not start where the array before it ends", entry.name));
      end = entry.end;
    }
    const std::uint64_t present = file_->size() - data_start_;
    if (present != end) damaged(present < end ? "it is truncated" : "it has bytes after the last array");
  }

  void read_checked(const Entry& entry, std::span<std::byte> bytes, Checksum& checksum) {
    read_exactly(bytes);
    checksum.add(bytes);
    if (entry.dtype == DType::boolean &&
        std::ranges::any_of(bytes, [](std::byte b) { return b > std::byte{1}; }))
      damaged(fmt::format("\"{}\" holds a boolean other than 0 and 1", entry.name));
  }

  Array read_array(const Entry& entry, Checksum& checksum) {
    file_->seek(data_start_ + entry.begin);
    return Array::build(entry.dtype, entry.shape,
                        [&](std::span<std::byte> bytes) { read_checked(entry, bytes, checksum); });
  }

  Array defer_array(const Entry& entry, bool has_checksum, Checksum& checksum) {
    constexpr std::uint64_t kPiece = 1 << 20;
    if (has_checksum || entry.dtype == DType::boolean) {
      file_->seek(data_start_ + entry.begin);
      std::vector<std::byte> piece;
      for (std::uint64_t at = entry.begin; at < entry.end; at += kPiece) {
        piece.resize(std::min(kPiece, entry.end - at));
        read_checked(entry, piece, checksum);
      }
    }
    return detail::array_in_file(file_, data_start_ + entry.begin, entry.dtype, entry.shape);
  }

  fs::path path_;
  std::shared_ptr<File> file_;
  std::uint64_t data_start_ = 0;
  std::vector<Entry> entries_;
  Weights weights_;
};

}  // namespace

void save_weights(const fs::path& file, const Weights& weights) {
  std::vector<Entry> entries;
  for (const auto& [name, array] : weights.arrays) {
    if (name == kMetadataKey) fail("save_weights: the name {} is reserved. Rename that array.", name);
    if (array.defined()) entries.push_back({name, array.dtype(), array.shape()});
  }
  sort_for_storage(entries);
  std::uint64_t offset = 0;
  for (Entry& entry : entries) {
    entry.begin = offset;
    entry.end = offset += weights.arrays.at(entry.name).nbytes();
  }

  Metadata metadata = weights.metadata;
  metadata[kVersionKey] = kVersion;
  Checksum checksum = header_checksum(metadata, entries);
  detail::replace_file(file, [&](File& output) {
    // The checksum has a fixed width, so the header is written again over itself once it is known.
    metadata[kChecksumKey] = checksum.hex();
    write_header(output, metadata, entries);
    for (const Entry& entry : entries) {
      detail::read_in_order(weights.arrays.at(entry.name), [&](std::span<const std::byte> bytes) {
        checksum.add(bytes);
        output.write(bytes);
      });
    }
    metadata[kChecksumKey] = checksum.hex();
    output.seek(0);
    write_header(output, metadata, entries);
  });
}

std::string checksum_of(const NamedArrays& arrays) {
  Checksum checksum;
  for (const auto& [name, x] : arrays) {
    checksum.add_text(fmt::format("{} {} {}", name, name_of(x.dtype()), to_string(x.shape())));
    detail::read_in_order(x, [&](std::span<const std::byte> bytes) { checksum.add(bytes); });
  }
  return checksum.hex();
}

Weights load_weights(const fs::path& file) { return Reader(file).read(/*deferred=*/false); }
Weights open_weights(const fs::path& file) { return Reader(file).read(/*deferred=*/true); }

}  // namespace shoal
