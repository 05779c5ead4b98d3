#include "run/checkpoint.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <functional>
#include <ranges>
#include <sstream>
#include <system_error>

#include "base/fail.h"
#include "io/file.h"
#include "run/prefixes.h"

namespace shoal::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVersion = "1";
/// Version 1, with the weights that never change in `kFixedFile`.
constexpr const char* kVersionWithoutFixed = "2";
constexpr const char* kFixedFile = "frozen.safetensors";
constexpr const char* kFinishedFile = "finished";
constexpr const char* kVersionKey = "shoal.checkpoint";
constexpr const char* kFixedDigestKey = "shoal.frozen";
constexpr const char* kStepKey = "shoal.step";
constexpr const char* kProcessorKey = "shoal.processor";
constexpr std::string_view kIdentityPrefix = "shoal.run.";
constexpr const char* kBestKey = "shoal.best";
constexpr std::string_view kBestPrefix = "best.";
constexpr std::string_view kModelPrefix = "model.";
constexpr std::string_view kOptimizerPrefix = "optimizer.";
constexpr std::string_view kStrategyPrefix = "strategy.";
constexpr const char* kStreamArray = "stream";
constexpr std::string_view kFilePrefix = "step-";
constexpr std::string_view kFileExtension = ".safetensors";
/// The newest, and one to fall back on.
constexpr std::size_t kKept = 2;

std::string worker_prefix(std::size_t index) { return fmt::format("worker.{}.", index); }

std::optional<std::int64_t> step_of(std::string_view name) {
  if (!name.starts_with(kFilePrefix)) return std::nullopt;
  std::int64_t step = 0;
  const auto [rest, error] = std::from_chars(name.begin() + kFilePrefix.size(), name.end(), step);
  if (error != std::errc() || step < 0 || std::string_view(rest, name.end()) != kFileExtension)
    return std::nullopt;
  return step;
}

/// The weights that `checkpoint`, which was read from `file`, leaves out.
NamedArrays fixed_weights(const fs::path& file, const Checkpoint& checkpoint, const std::string& digest,
                          NamedArrays spare, const Log& log) {
  const fs::path fixed = file.parent_path() / kFixedFile;
  try {
    if (!fs::exists(fixed))
      fail<DataLoss>("{} lacks the weights in {}. Restore that file from a copy.", file.string(),
                     fixed.string());
    return open_weights(fixed).arrays;
  } catch (const DataLoss& error) {
    std::erase_if(spare, [&](const auto& weight) { return checkpoint.model.arrays.contains(weight.first); });
    if (digest.empty()) throw;
    if (checksum_of(spare) != digest)
      fail<DataLoss>("{} A resume that is given the run's frozen weights writes that file anew.",
                     error.what());
  }
  save_weights(fixed, {spare, {}});
  log(fmt::format("warning: {} was damaged or gone, and is written anew from the given model.",
                  fixed.string()));
  return open_weights(fixed).arrays;
}

Checkpoint read_checkpoint(const fs::path& file, std::int64_t step, const NamedArrays& spare,
                           const Log& log) {
  Weights content = open_weights(file);
  Metadata& metadata = content.metadata;
  const std::string version = metadata.contains(kVersionKey) ? metadata[kVersionKey] : kVersion;
  if (version != kVersion && version != kVersionWithoutFixed) {
    fail("{}: the checkpoint has version {}, and this Shoal reads up to version {}. Use a newer Shoal.",
         file.string(), version, kVersionWithoutFixed);
  }
  if (metadata[kStepKey] != std::to_string(step)) {
    fail<DataLoss>("{} is not the checkpoint of step {}. Give it back its own name.", file.string(), step);
  }
  const std::string digest = metadata[kFixedDigestKey];
  Checkpoint checkpoint = to_checkpoint(std::move(content), file.string());
  if (version == kVersion) return checkpoint;
  for (const auto& [path, weight] : fixed_weights(file, checkpoint, digest, spare, log)) {
    checkpoint.model.arrays[path] = weight;
    if (!checkpoint.best.arrays.empty()) checkpoint.best.arrays[path] = weight;
  }
  return checkpoint;
}

}  // namespace

std::vector<Array*> Checkpoint::arrays() {
  std::vector<NamedArrays*> groups{&model.arrays, &optimizer, &best.arrays, &strategy};
  for (NamedArrays& own : workers) groups.push_back(&own);
  std::vector<Array*> all;
  for (NamedArrays* group : groups) {
    for (auto& [name, x] : *group) {
      if (x.defined()) all.push_back(&x);
    }
  }
  return all;
}

Weights to_weights(const Checkpoint& checkpoint) {
  Weights content{{}, checkpoint.model.metadata};
  add_prefixed(content.arrays, kModelPrefix, checkpoint.model.arrays);
  add_prefixed(content.arrays, kOptimizerPrefix, checkpoint.optimizer);
  add_prefixed(content.metadata, kIdentityPrefix, checkpoint.identity);
  if (const BestWeights& best = checkpoint.best; !best.arrays.empty()) {
    add_prefixed(content.arrays, kBestPrefix, best.arrays);
    content.metadata[kBestKey] = fmt::format("{} {} {}", best.loss, best.step, best.validated);
  }
  content.metadata[kVersionKey] = kVersion;
  content.metadata[kStepKey] = std::to_string(checkpoint.step);
  content.metadata[kProcessorKey] = checkpoint.processor;
  add_prefixed(content.arrays, kStrategyPrefix, checkpoint.strategy);
  for (std::size_t index = 0; index < checkpoint.workers.size(); ++index)
    add_prefixed(content.arrays, worker_prefix(index), checkpoint.workers[index]);
  if (!checkpoint.stream.empty())
    content.arrays[kStreamArray] =
        Array::from_bytes(DType::u8, {std::ssize(checkpoint.stream)}, bytes_of(checkpoint.stream));
  return content;
}

Checkpoint to_checkpoint(Weights content, const std::string& origin) {
  auto& [arrays, metadata] = content;
  Checkpoint checkpoint{std::stoll(metadata[kStepKey]),
                        {take_prefixed(arrays, kModelPrefix), {}},
                        take_prefixed(arrays, kOptimizerPrefix),
                        take_prefixed(metadata, kIdentityPrefix),
                        metadata[kProcessorKey]};
  BestWeights& best = checkpoint.best = {take_prefixed(arrays, kBestPrefix)};
  std::istringstream figures(metadata[kBestKey]);
  figures.imbue(std::locale::classic());
  if (!best.arrays.empty() && !(figures >> best.loss >> best.step >> best.validated))
    fail<DataLoss>("{}: {} is malformed. Restore the file from a copy.", origin, kBestKey);
  checkpoint.strategy = take_prefixed(arrays, kStrategyPrefix);
  for (NamedArrays own; !(own = take_prefixed(arrays, worker_prefix(checkpoint.workers.size()))).empty();)
    checkpoint.workers.push_back(own);
  if (const auto stream = arrays.find(kStreamArray); stream != arrays.end()) {
    checkpoint.stream.resize(stream->second.nbytes());
    stream->second.read(stream->second.dtype(), std::as_writable_bytes(std::span(checkpoint.stream)));
  }
  for (const char* key : {kVersionKey, kStepKey, kProcessorKey, kBestKey, kFixedDigestKey})
    metadata.erase(key);
  checkpoint.model.metadata = std::move(metadata);
  return checkpoint;
}

std::vector<std::pair<std::int64_t, fs::path>> CheckpointStore::files() const {
  std::vector<std::pair<std::int64_t, fs::path>> found;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_, error)) {
    if (const auto step = step_of(entry.path().filename().string())) found.emplace_back(*step, entry.path());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    fail("cannot list {}: {}. Check the path and its permissions.", folder_.string(), error.message());
  }
  std::ranges::sort(found, std::greater());
  return found;
}

std::optional<std::int64_t> CheckpointStore::newest_step(std::int64_t before) const {
  for (const auto& [step, file] : files()) {
    if (step < before) return step;
  }
  return std::nullopt;
}

void CheckpointStore::save(Checkpoint checkpoint, const std::vector<std::string>& fixed) {
  create_folder(folder_);
  NamedArrays unchanging;
  for (const std::string& path : fixed) {
    unchanging.insert(checkpoint.model.arrays.extract(path));
    checkpoint.best.arrays.erase(path);
  }
  Weights content = to_weights(checkpoint);
  if (!fixed.empty()) {
    if (fixed_digest_.empty()) {
      save_weights(folder_ / kFixedFile, {unchanging, {}});
      fixed_digest_ = checksum_of(unchanging);
    }
    content.metadata[kVersionKey] = kVersionWithoutFixed;
    content.metadata[kFixedDigestKey] = fixed_digest_;
  }
  save_weights(folder_ / fmt::format("{}{:09}{}", kFilePrefix, checkpoint.step, kFileExtension), content);
  remove_old_files();
}

void CheckpointStore::remove_old_files() const {
  // A file that cannot be removed costs only room.
  std::error_code ignored;
  const auto all = files();
  for (std::size_t i = kKept; i < all.size(); ++i) {
    if (all[i].first != finished_step()) fs::remove(all[i].second, ignored);
  }
}

std::optional<std::int64_t> CheckpointStore::finished_step() const {
  std::int64_t step = 0;
  return std::ifstream(folder_ / kFinishedFile) >> step ? std::optional(step) : std::nullopt;
}

void CheckpointStore::set_finished_step(std::optional<std::int64_t> step) const {
  if (step) return replace_file(folder_ / kFinishedFile, fmt::format("{}\n", *step));
  if (std::error_code ignored; fs::remove(folder_ / kFinishedFile, ignored)) remove_old_files();
}

void CheckpointStore::clear() const {
  const auto all = files();
  for (const auto& [step, file] : all | std::views::reverse) fs::remove(file);
  for (const char* name : {kFixedFile, kFinishedFile}) fs::remove(folder_ / name);
}

std::optional<Checkpoint> CheckpointStore::load(const Log& log, const NamedArrays& spare) const {
  std::vector<std::string> damage;
  for (const auto& [step, file] : files()) {
    try {
      Checkpoint checkpoint = read_checkpoint(file, step, spare, log);
      for (const std::string& message : damage) {
        log(fmt::format("warning: falling back to the checkpoint of step {}. {}", step, message));
      }
      return checkpoint;
    } catch (const DataLoss& error) {
      damage.emplace_back(error.what());
    }
  }
  if (damage.empty()) return std::nullopt;
  fail<DataLoss>("no checkpoint in {} is intact. {}", folder_.string(), damage.front());
}

void CheckpointStore::set_aside_after(std::int64_t step) const {
  for (const auto& [later, file] : files()) {
    if (later <= step) break;
    std::error_code error;
    fs::rename(file, file.string() + ".damaged", error);
    if (error) fail<IoError>("cannot rename {}: {}. Remove it.", file.string(), error.message());
  }
}

}  // namespace shoal::detail
