#include "models/foreign_tensors.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "base/numeric.h"
#include "data/text/text_file.h"
#include "io/json.h"
#include "ops/storage.h"
#include "shoal/random.h"
#include "shoal/weights.h"

namespace shoal::detail {
namespace {

namespace fs = std::filesystem;
using models::TensorNames;

/// Without the prefix.
std::string renamed(const TensorNames& names, std::string path) {
  for (const auto& [own, foreign] : names.renamings) {
    if (const std::size_t at = path.find(own); at != std::string::npos) path.replace(at, own.size(), foreign);
  }
  return path;
}

/// Axis i of a file's tensor is this axis of the leaf. PyTorch has the outputs first, and then the inputs.
std::vector<int> foreign_order(const TensorNames& names, const std::string& path, int rank) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (!names.has_outputs_first || !path.ends_with(".weight") || rank < 2) return order;
  std::ranges::rotate(order, order.end() - 2);
  std::swap(order[0], order[1]);
  return order;
}

Shape in_order(const Shape& shape, const std::vector<int>& order) {
  Shape moved;
  for (const int axis : order) moved.push_back(shape[axis]);
  return moved;
}

/// It holds all of `x` only while it is read, and on no device.
Array deferred_transpose(const Array& x, const std::vector<int>& order) {
  if (std::ranges::is_sorted(order)) return x;
  const Shape shape = in_order(x.shape(), order);
  const Shape strides = in_order(Layout::dense(type_of(x)).strides, order);
  return deferred_array(
      x.dtype(), shape, [=](std::span<const ElementRun> runs, std::span<std::byte> destination) {
        visit_size(x.dtype(), [&]<class T>(T /*tag*/) {
          std::vector<T> stored(x.size());
          x.read(x.dtype(), std::as_writable_bytes(std::span(stored)));
          const std::int64_t width = shape.back();
          const std::int64_t step = strides.back();
          auto* to = reinterpret_cast<T*>(destination.data());
          for (const ElementRun& run : runs) {
            for (std::int64_t at = run.first, end = run.first + run.count; at < end;) {
              std::int64_t offset = 0;
              for (std::int64_t axis = std::ssize(shape) - 1, rest = at; axis >= 0; rest /= shape[axis--])
                offset += rest % shape[axis] * strides[axis];
              const std::int64_t count = std::min(width - at % width, end - at);
              for (const T *from = &stored[offset], *const last = to + count; to != last; from += step)
                *to++ = *from;
              at += count;
            }
          }
        });
      });
}

/// A row at a time, so that neither is made whole.
bool are_same_matrix(const Array& one, const Array& other) {
  if (one.ndim() != 2 || one.shape() != other.shape() || one.dtype() != other.dtype()) return false;
  std::vector<std::byte> row(one.shape(1) * size_of(one.dtype()));
  std::vector<std::byte> other_row(row.size());
  for (std::int64_t first = 0; first < one.size(); first += one.shape(1)) {
    const std::array run{ElementRun{first, one.shape(1)}};
    read_elements(one, run, row);
    read_elements(other, run, other_row);
    if (row != other_row) return false;
  }
  return true;
}

std::set<fs::path> weight_files(const fs::path& folder) {
  const fs::path index = folder / "model.safetensors.index.json";
  if (std::error_code ignored; fs::exists(folder / kModelWeightsFile, ignored))
    return {folder / kModelWeightsFile};
  if (std::error_code ignored; !fs::exists(index, ignored)) {
    fail("{} is missing. Download it, or save the model with safe_serialization=True.",
         (folder / kModelWeightsFile).string());
  }
  std::set<fs::path> files;
  nlohmann::json listing = parse_object(read_text(index), index.string(), "Download it again.");
  for (const nlohmann::json& file : listing["weight_map"]) {
    if (!file.is_string() || fs::path(file.get<std::string>()).has_parent_path())
      fail("{} names something other than a file beside it. Download it again.", index.string());
    files.insert(folder / file.get<std::string>());
  }
  return files;
}

/// By their names without the prefix.
NamedArrays open_tensors(const fs::path& folder, const TensorNames& names) {
  NamedArrays stored;
  for (const fs::path& file : weight_files(folder)) {
    for (const auto& [name, x] : open_weights(file).arrays) {
      if (!stored.emplace(name.starts_with(names.prefix) ? name.substr(names.prefix.size()) : name, x).second)
        fail("{} has the tensor \"{}\" twice. Use the files of one model.", folder.string(), name);
    }
  }
  const auto& [copy, original] = names.tied;
  if (const auto head = stored.extract(copy);
      head && !are_same_matrix(head.mapped(), stored.try_emplace(original, head.mapped()).first->second) &&
      head.mapped().ndim() == 2) {
    fail(
        "{}: the tensor \"{}\" differs from \"{}\", but this model ties the two. Correct "
        "tie_word_embeddings, or use a model with tied embeddings.",
        folder.string(), copy, original);
  }
  return stored;
}

}  // namespace

std::string foreign_name(const TensorNames& names, std::string path) {
  const std::string name = renamed(names, std::move(path));
  return name.starts_with("lm_head.") ? name : names.prefix + name;
}

Array foreign_layout(const TensorNames& names, const std::string& path, const Array& leaf) {
  return deferred_transpose(leaf, foreign_order(names, path, leaf.ndim()));
}

models::Network read_foreign_network(const fs::path& folder, const models::Spec& spec, bool keeps_16_bits) {
  const TensorNames names = models::find_family(spec.kind).hugging_face.value().tensors(spec);
  NamedArrays stored = open_tensors(folder, names);
  const std::string place = folder.string();
  if (spec.layers > std::ssize(stored)) {
    fail("{} has {} tensors, too few for the {} layers in {}. Use the files of one model.", place,
         stored.size(), spec.layers, kModelConfigFile);
  }
  const models::Network like = shoal::defer([&] { return models::Network::init(random::key(0), spec); });
  Arrays leaves = tree_leaves(like);
  const std::vector<std::string> paths = tree_paths(like);
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    const std::string name = renamed(names, paths[i]);
    const auto entry = stored.extract(name);
    if (!entry)
      fail("{} lacks the tensor \"{}\". Download it again, or correct {}.", place, name, kModelConfigFile);
    const Array& x = entry.mapped();
    const std::vector<int> order = foreign_order(names, paths[i], leaves[i].ndim());
    if (const Shape expected = in_order(leaves[i].shape(), order);
        x.shape() != expected || !is_floating(x.dtype())) {
      fail("{}: the tensor \"{}\" is {} {}, but {} asks for floats of {}. Use the files of one model.", place,
           name, name_of(x.dtype()), to_string(x.shape()), kModelConfigFile, to_string(expected));
    }
    std::vector<int> back(order.size());
    for (std::size_t axis = 0; axis < order.size(); ++axis) back[order[axis]] = static_cast<int>(axis);
    const Array own = deferred_transpose(x, back);
    leaves[i] = keeps_16_bits && x.ndim() == 2 && is_half(x.dtype()) ? own : deferred_astype(own, DType::f32);
  }
  for (const auto& entry : stored) {
    if (std::ranges::none_of(names.ignored,
                             [&](const std::string& ending) { return entry.first.ends_with(ending); }))
      fail("{} has the tensor \"{}\", which is no part of the model in {}. Use the files of one model.",
           place, entry.first, kModelConfigFile);
  }
  return tree_unflatten(like, leaves);
}

}  // namespace shoal::detail
