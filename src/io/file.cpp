#include "io/file.h"

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <set>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "base/fail.h"
#include "io/stream.h"

namespace shoal::detail {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kNewFileMode = 0666;

std::string last_system_error() { return std::generic_category().message(errno); }

bool means_full_disk(int error) { return error == ENOSPC || error == EDQUOT || error == EFBIG; }

/// The descriptors that hold a lock. A fork shares such a lock, and would keep it for as long as it lives.
class HeldLocks {
 public:
  static HeldLocks& of_process() {
    // Never destroyed: files may be closed after main.
    static HeldLocks& locks = *std::make_unique<HeldLocks>().release();
    return locks;
  }

  HeldLocks() {
    ::pthread_atfork([] { of_process().mutex_.lock(); }, [] { of_process().mutex_.unlock(); },
                     [] { of_process().disown_in_fork(); });
  }

  void add(int descriptor) {
    const std::lock_guard lock(mutex_);
    descriptors_.insert(descriptor);
  }

  /// Closing alone would leave the lock with a fork that has not run `disown_in_fork` yet.
  void release(int descriptor) {
    const std::lock_guard lock(mutex_);
    if (descriptors_.erase(descriptor) > 0) ::flock(descriptor, LOCK_UN);
  }

 private:
  /// The descriptors stay open on /dev/null, since the fork's copies of the files will close them.
  void disown_in_fork() {
    if (const int null = descriptors_.empty() ? -1 : ::open("/dev/null", O_WRONLY | O_CLOEXEC); null >= 0) {
      for (const int descriptor : descriptors_) ::dup3(null, descriptor, O_CLOEXEC);
      ::close(null);
    }
    descriptors_.clear();
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::set<int> descriptors_;
};

}  // namespace

File::File(int descriptor, fs::path path) : descriptor_(descriptor), path_(std::move(path)) {}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File::~File() {
  if (descriptor_ < 0) return;
  HeldLocks::of_process().release(descriptor_);
  ::close(descriptor_);
}

File File::open_to_read(const fs::path& path) {
  File file(::open(path.c_str(), O_RDONLY | O_CLOEXEC), path);
  if (file.descriptor_ < 0) fail("cannot read {}: {}. Check the path.", path.string(), last_system_error());
  if (fs::is_directory(path)) fail("cannot read {}: it is a folder. Name a file.", path.string());
  return file;
}

File File::open_to_write(const fs::path& path) {
  File file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, kNewFileMode), path);
  if (file.descriptor_ < 0) file.fail_to("create");
  file.seek(file.size());
  return file;
}

File File::open_scratch() {
  const char* chosen = std::getenv("TMPDIR");
  const fs::path folder = chosen != nullptr && *chosen != '\0' ? chosen : "/var/tmp";
  std::string name = (folder / "shoal-XXXXXX").string();
  File file(::mkostemp(name.data(), O_CLOEXEC),
            fmt::format("a scratch file in {} (TMPDIR chooses the folder)", folder.string()));
  if (file.descriptor_ < 0) file.fail_to("create");
  ::unlink(name.c_str());
  return file;
}

void File::fail_to(std::string_view action) const {
  const bool full = means_full_disk(errno);
  const std::string reason = last_system_error();
  fail<IoError>("cannot {} {}: {}.{}", action, path_.string(), reason,
                full ? " Make room on the disk; what was saved before is intact." : "");
}

std::uint64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_to("examine");
  return static_cast<std::uint64_t>(status.st_size);
}

std::size_t File::read(std::span<std::byte> destination) {
  std::size_t done = 0;
  while (done < destination.size()) {
    const ssize_t count = ::read(descriptor_, destination.data() + done, destination.size() - done);
    if (count == 0) break;
    if (count > 0) {
      done += static_cast<std::size_t>(count);
    } else if (errno != EINTR) {
      fail_to("read");
    }
  }
  return done;
}

void File::read_at(std::uint64_t offset, std::span<std::byte> destination) const {
  while (!destination.empty()) {
    const ssize_t count =
        ::pread(descriptor_, destination.data(), destination.size(), static_cast<off_t>(offset));
    if (count == 0) fail<DataLoss>("{} ends before offset {}. Was it changed?", path_.string(), offset);
    if (count > 0) {
      offset += static_cast<std::uint64_t>(count);
      destination = destination.subspan(static_cast<std::size_t>(count));
    } else if (errno != EINTR) {
      fail_to("read");
    }
  }
}

void File::expect_read(std::uint64_t offset, std::uint64_t length) const {
  ::posix_fadvise(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(length), POSIX_FADV_WILLNEED);
}

fs::path File::alias() const { return fmt::format("/proc/self/fd/{}", descriptor_); }

void File::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    } else if (errno != EINTR) {
      fail_to("write");
    }
  }
}

void File::seek(std::uint64_t offset) {
  if (::lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) < 0) fail_to("seek in");
}

void File::truncate(std::uint64_t size) {
  if (::ftruncate(descriptor_, static_cast<off_t>(size)) != 0) fail_to("shorten");
  seek(size);
}

void File::sync() {
  // EINVAL is how a file system says that it has nothing to flush.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) fail_to("write");
}

bool File::try_lock() {
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0) {
    HeldLocks::of_process().add(descriptor_);
    return true;
  }
  if (errno == EWOULDBLOCK) return false;
  // Some cluster file systems are mounted without locks, which is no reason to refuse to train.
  if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP) return true;
  fail_to("lock");
}

std::string read_file(const fs::path& path) { return decompress(InputStream::open(path)).read_rest(); }

std::vector<fs::path> match_files(const std::string& pattern, bool with_folders) {
  std::error_code ignored;
  if (fs::exists(pattern, ignored)) return {pattern};
  if (pattern.find_first_of("*?[{") == std::string::npos) File::open_to_read(pattern);  // Says why not.
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&found, ::globfree);
  ::glob(pattern.c_str(), GLOB_BRACE | GLOB_NOSORT, nullptr, &found);
  std::vector<fs::path> files(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  std::erase_if(files,
                [&](const fs::path& file) { return !with_folders && fs::is_directory(file, ignored); });
  if (files.empty()) fail("no file matches {}. Check the pattern.", pattern);
  // By bytes, so that the order does not depend on the locale.
  std::ranges::sort(files);
  files.erase(std::unique(files.begin(), files.end()), files.end());
  return files;
}

std::string extension_of(const fs::path& path) {
  std::string extension = path.extension().string();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return extension == ".gz" ? extension_of(path.stem()) : extension;
}

void create_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (means_full_disk(error.value())) {
    fail<IoError>("cannot create {}: {}. Make room on the disk.", path.string(), error.message());
  }
  if (error)
    fail("cannot create {}: {}. Choose a folder that you can write to.", path.string(), error.message());
}

void replace_file(const fs::path& path, const std::function<void(File&)>& write) {
  const fs::path partial = fmt::format("{}.{}{}", path.string(), ::gettid(), kPartialExtension);
  File file(::open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, kNewFileMode), path);
  if (file.descriptor_ < 0) file.fail_to("create");
  try {
    write(file);
    file.sync();
    if (::rename(partial.c_str(), path.c_str()) != 0) file.fail_to("replace");
  } catch (...) {
    ::unlink(partial.c_str());
    throw;
  }
  // The new name survives a power cut only once its folder is on the disk too.
  const fs::path parent = fs::absolute(path).parent_path();
  File folder(::open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), parent);
  if (folder.descriptor_ >= 0) folder.sync();
}

void replace_file(const fs::path& path, std::string_view text) {
  replace_file(path, [&](File& file) { file.write(bytes_of(text)); });
}

void Checksum::add(std::span<const std::byte> bytes) {
  if (bytes.empty()) return;  // zlib takes a null pointer as a request to start again.
  value_ =
      static_cast<std::uint32_t>(crc32_z(value_, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

void Checksum::add_text(std::string_view text) {
  constexpr std::byte kTerminator{0};
  add(bytes_of(text));
  add({&kTerminator, 1});
}

std::string Checksum::hex() const { return fmt::format("{:08x}", value_); }

}  // namespace shoal::detail
