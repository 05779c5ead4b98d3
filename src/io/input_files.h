#pragma once

// From the paths that a user names to the files that are read.

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/function_ref.h"
#include "io/file.h"
#include "io/stream.h"
#include "shoal/detail/slow_progress.h"
#include "shoal/paths.h"

namespace shoal::detail {

bool is_folder(const std::filesystem::path& path);
/// The files and folders in `folder`, sorted. Hidden ones are left out, such as .ipynb_checkpoints and what
/// macOS adds to archives.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);
/// The files in `folder` and below it, in the same way.
std::vector<std::filesystem::path> files_below(const std::filesystem::path& folder);

/// The files and folders that `paths` name, with each pattern's matches sorted. Throws if an entry matches
/// nothing, or if one is named twice.
std::vector<std::filesystem::path> match_paths(const Paths& paths);

using ListFolder = FunctionRef<std::vector<std::filesystem::path>(const std::filesystem::path& folder)>;
/// The same, with `list(folder)` in the place of each folder.
std::vector<std::filesystem::path> list_files(const Paths& paths, ListFolder list);

/// A file that can be read many times. The content of a pipe is kept in a scratch file for that.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  [[nodiscard]] const std::string& name() const { return name_; }
  /// The content, decompressed if it is gzip. `progress` hears how far it is read, and outlives the stream.
  [[nodiscard]] InputStream open(SlowProgress* progress = nullptr) const;

 private:
  std::string name_;
  std::shared_ptr<File> copy_;
};

}  // namespace shoal::detail
