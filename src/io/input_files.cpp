#include "io/input_files.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/text.h"

namespace shoal::detail {
namespace {

namespace fs = std::filesystem;

void add_files_below(const fs::path& folder, int depth, std::vector<fs::path>& files) {
  constexpr int kDeepest = 16;
  if (depth > kDeepest)
    fail("{} is nested more than {} deep. Look for a link to a folder above it.", folder.string(), kDeepest);
  for (const fs::path& entry : entries_of(folder))
    is_folder(entry) ? add_files_below(entry, depth + 1, files) : files.push_back(entry);
}

/// The rows of such a file would both train and validate.
void check_distinct(const std::vector<fs::path>& paths) {
  std::set<fs::path> seen;
  for (const fs::path& path : paths) {
    if (!seen.insert((fs::absolute(path) / "").lexically_normal()).second)
      fail("{} is named twice. Name each file once.", path.string());
  }
}

}  // namespace

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> entries(fs::directory_iterator(folder, error), fs::directory_iterator());
  if (error)
    fail("cannot list {}: {}. Check the path and its permissions.", folder.string(), error.message());
  std::erase_if(entries, [](const fs::path& entry) {
    const std::string name = entry.filename().string();
    return name.starts_with('.') || name == "__MACOSX";
  });
  std::ranges::sort(entries);
  return entries;
}

std::vector<fs::path> files_below(const fs::path& folder) {
  std::vector<fs::path> files;
  add_files_below(folder, 0, files);
  return files;
}

std::vector<fs::path> match_paths(const Paths& paths) {
  if (paths.empty()) fail("no data is named. Give a file, a folder or a pattern.");
  std::vector<fs::path> found;
  for (const std::string& entry : paths.entries)
    std::ranges::move(match_files(entry, /*with_folders=*/true), std::back_inserter(found));
  check_distinct(found);
  return found;
}

std::vector<fs::path> list_files(const Paths& paths, ListFolder list) {
  std::vector<fs::path> files;
  for (const fs::path& path : match_paths(paths))
    std::ranges::move(is_folder(path) ? list(path) : std::vector{path}, std::back_inserter(files));
  check_distinct(files);
  return files;
}

InputFile::InputFile(const fs::path& path) : name_(path.string()) {
  if (std::error_code ignored; fs::is_regular_file(path, ignored)) return;
  InputStream input = InputStream::open(path);
  if (input.peek(1).empty())
    fail("{} gave nothing. A pipe can be read once, by one process: save the data to a file.", name_);
  copy_ = std::make_shared<File>(File::open_scratch());
  for (std::string_view part = input.peek(1); !part.empty(); part = input.peek(1)) {
    copy_->write(bytes_of(part));
    input.consume(part.size());
  }
}

InputStream InputFile::open(SlowProgress* progress) const {
  const fs::path path = copy_ ? copy_->alias() : fs::path(name_);
  if (progress == nullptr) return decompress(InputStream::open(path, name_));
  const auto file = std::make_shared<File>(File::open_to_read(path));
  return decompress(
      {name_, [file, progress, name = name_, done = std::size_t{0}](std::span<char> room) mutable {
         progress->report([&] {
           return fmt::format("Reading {}: {} of {}.", name, format_bytes(done), format_bytes(file->size()));
         });
         const std::size_t count = file->read(std::as_writable_bytes(room));
         done += count;
         return count;
       }});
}

}  // namespace shoal::detail
