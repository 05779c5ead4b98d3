// The families by name, and the checks of a Spec that they share.

#include <algorithm>
#include <map>
#include <mutex>

#include <fmt/ranges.h>

#include "base/fail.h"
#include "models/first_weights.h"
#include "ops/trace.h"
#include "shoal/model_family.h"
#include "shoal/random.h"

namespace shoal::models {
namespace {

using detail::fail;

// These catch slips of the keyboard, which would otherwise fill the memory piece by piece.
constexpr std::int64_t kMaxLayers = 10'000;
constexpr std::int64_t kMaxSize = std::int64_t{1} << 29;
constexpr double kMaxParameters = 1e15;

struct Registry {
  std::mutex mutex;
  /// Entries are never changed or removed, so references to them stay valid.
  std::map<std::string, Family, std::less<>> families;
};

Registry& registry() {
  static Registry instance;
  return instance;
}

const Preset* find_preset(const Family& family, std::string_view name) {
  for (const auto& [own, preset] : family.presets) {
    if (own == name) return &preset;
  }
  return name == family.kind && !family.presets.empty() ? &family.presets.front().second : nullptr;
}

void check_size(const Spec& spec, std::string_view name, std::int64_t size, bool used) {
  if (used && size < 1) fail("{}: {} is {}. Make it at least 1.", spec.kind, name, size);
  if (!used && size != 0)
    fail("{}: {} is {}, but this model has no such size. Leave it out.", spec.kind, name, size);
  if (size > kMaxSize)
    fail("{}: {} is {}, and no memory holds so many parameters. Make it smaller.", spec.kind, name, size);
}

void check_sizes(const Family& family, const Spec& spec) {
  const auto has = [&](const char* name) { return std::ranges::count(family.sizes, name) > 0; };
  const bool reads_text = family.inputs == Inputs::tokens;
  if (spec.layers > kMaxLayers)
    fail("{}: layers is {}. Choose at most {}.", spec.kind, spec.layers, kMaxLayers);
  check_size(spec, "outputs", spec.outputs, true);
  check_size(spec, "layers", spec.layers, has("layers"));
  check_size(spec, "heads", spec.heads, has("heads"));
  if (spec.kv_heads != 0) check_size(spec, "kv-heads", spec.kv_heads, has("kv-heads"));
  if (spec.lora.rank != 0) check_size(spec, "the rank of LoRA", spec.lora.rank, true);
  check_size(spec, "width", spec.width, has("width"));
  check_size(spec, "context", spec.context, reads_text);
  for (const std::int64_t width : spec.hidden) check_size(spec, "hidden", width, has("hidden"));
  for (const std::int64_t rows : spec.embeddings) check_size(spec, "embeddings", rows, has("embeddings"));
  if (!spec.embeddings.empty() &&
      (spec.input.size() != 1 || spec.input.front() < std::ssize(spec.embeddings)))
    fail("{}: an example has shape {}. Give it a feature for each of the {} embeddings.", spec.kind,
         to_string(spec.input), spec.embeddings.size());
  for (const std::int64_t extent : spec.input) check_size(spec, "an extent of the input", extent, true);
  if (!(spec.dropout >= 0 && spec.dropout < 1))
    fail("{}: dropout is {}. Make it at least 0 and less than 1.", spec.kind, spec.dropout);
  if (!reads_text && spec.input.empty())
    fail("{}: the input shape is empty. Give that of one example, such as [28, 28, 1].", spec.kind);
  if (family.inputs == Inputs::images && spec.input.size() != 2 && spec.input.size() != 3) {
    fail("{}: an example has shape {}, which is no image. Give [height, width, channels], or use mlp.",
         spec.kind, to_string(spec.input));
  }
  if (family.check) family.check(spec);
}

}  // namespace

bool register_family(Family family) {
  if (family.kind.empty() || !family.init)
    fail("register_family: the family has no kind or no init. Give both.");
  const std::lock_guard lock(registry().mutex);
  std::vector<std::string> names{family.kind};
  for (const auto& [name, preset] : family.presets) names.push_back(name);
  for (const auto& [kind, other] : registry().families) {
    for (const std::string& name : names) {
      if (name == kind || find_preset(other, name) != nullptr)
        fail("register_family: the family {} has the name \"{}\" already. Choose another.", kind, name);
    }
  }
  for (auto& [name, preset] : family.presets) preset.spec.kind = family.kind;
  registry().families.emplace(names.front(), std::move(family));
  return true;
}

std::vector<const Family*> families() {
  const std::lock_guard lock(registry().mutex);
  std::vector<const Family*> all;
  for (const auto& [kind, family] : registry().families) all.push_back(&family);
  return all;
}

const Family& find_family(std::string_view kind) {
  std::vector<std::string> kinds;
  for (const Family* family : families()) {
    if (family->kind == kind) return *family;
    kinds.push_back(family->kind);
  }
  fail("There is no model of the kind \"{}\". Choose one of {}, or use the program that registers it.", kind,
       fmt::join(kinds, ", "));
}

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Family* family : families()) {
    for (const auto& [name, entry] : family->presets) names.push_back(name);
  }
  return names;
}

Preset preset(std::string_view name) {
  for (const Family* family : families()) {
    if (const Preset* found = find_preset(*family, name)) return *found;
  }
  fail("There is no model \"{}\". Choose one of {}.", name, fmt::join(preset_names(), ", "));
}

bool Spec::reads_text() const { return !kind.empty() && find_family(kind).inputs == Inputs::tokens; }

std::int64_t parameter_count(const Spec& spec) {
  const Family& family = find_family(spec.kind);
  check_sizes(family, spec);
  // A double is exact up to kMaxParameters, and cannot overflow beyond it.
  double count = 0;
  detail::trace({}, [&](const Arrays& /*none*/) {
    for (const Array& leaf : tree_leaves(detail::first_weights(random::key(0), spec)))
      count += static_cast<double>(leaf.size());
    return Arrays();
  });
  if (count > kMaxParameters)
    fail("{}: these sizes give {:.3g} parameters, which no memory holds. Choose smaller ones.", spec.kind,
         count);
  return static_cast<std::int64_t>(count);
}

void validate(const Spec& spec) { parameter_count(spec); }

TensorSplits tensor_splits(const Spec& spec) {
  const Family& family = find_family(spec.kind);
  return family.splits ? family.splits(spec) : TensorSplits();
}

}  // namespace shoal::models
