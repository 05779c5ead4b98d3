#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::detail {

inline std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

/// An open file. Every error names its path.
class File {
 public:
  /// Throws InvalidArgument if `path` is missing, unreadable or a folder.
  static File open_to_read(const std::filesystem::path& path);
  /// Creates the file if need be, keeps its content, and stands at its end. Throws IoError.
  static File open_to_write(const std::filesystem::path& path);

  /// A file without a name in TMPDIR, or else in /var/tmp, since /tmp is often memory. It goes with its
  /// process.
  static File open_scratch();

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  [[nodiscard]] std::uint64_t size() const;
  /// Fills as much of `destination` as the file has left, and returns how much that is.
  std::size_t read(std::span<std::byte> destination);
  /// Fills all of `destination` from `offset` on, without moving. Safe on several threads at once.
  void read_at(std::uint64_t offset, std::span<std::byte> destination) const;
  /// Lets the system start reading a part that will soon be wanted.
  void expect_read(std::uint64_t offset, std::uint64_t length) const;
  /// A path that opens this file anew, even if it has no name.
  [[nodiscard]] std::filesystem::path alias() const;
  void write(std::span<const std::byte> bytes);
  void seek(std::uint64_t offset);
  /// Cuts the file at `size` and stands there.
  void truncate(std::uint64_t size);
  /// Returns once what was written is on the disk.
  void sync();
  /// False if another open file holds the lock. It ends with this object or its process, however that dies.
  bool try_lock();

 private:
  File(int descriptor, std::filesystem::path path);
  [[noreturn]] void fail_to(std::string_view action) const;

  friend void replace_file(const std::filesystem::path& path, const std::function<void(File&)>& write);

  int descriptor_;
  std::filesystem::path path_;
};

/// The whole file, decompressed if it is gzip. A pipe will do.
std::string read_file(const std::filesystem::path& path);

/// The file `pattern` if there is one, or else the matches of its `*`, `?`, `[]` and `{}`, sorted. Throws if
/// there are none. Folders match only `with_folders`.
std::vector<std::filesystem::path> match_files(const std::string& pattern, bool with_folders = false);

/// ".csv" for "a.CSV" and for "a.csv.gz".
std::string extension_of(const std::filesystem::path& path);

/// Creates the folder and its parents, unless it exists. A full disk throws IoError, and a bad path
/// InvalidArgument.
void create_folder(const std::filesystem::path& path);

/// The extension of what `replace_file` leaves behind if its process is killed.
inline constexpr std::string_view kPartialExtension = ".partial";

/// Lets `write` fill a temporary file, which takes the place of `path` once it is on the disk.
void replace_file(const std::filesystem::path& path, const std::function<void(File&)>& write);
void replace_file(const std::filesystem::path& path, std::string_view text);

/// A running CRC-32.
class Checksum {
 public:
  void add(std::span<const std::byte> bytes);
  /// Adds a terminator too, so that the boundaries between texts count.
  void add_text(std::string_view text);
  /// Eight hexadecimal digits.
  [[nodiscard]] std::string hex() const;

 private:
  std::uint32_t value_ = 0;
};

}  // namespace shoal::detail
