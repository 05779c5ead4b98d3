// How a run takes over the weights that --init names.

#include <algorithm>

#include "shoal/deferred.h"
#include "shoal/detail/usable_memory.h"
#include "shoal/model_family.h"
#include "tasks/base_model.h"
#include "tasks/run_setup.h"

namespace shoal::tasks {
namespace {

/// The system grants memory that it does not have, and then kills the process without a word.
void check_memory(const SavedModel& model, const RunSettings& settings, const std::optional<Origin>& origin) {
  const std::string optimizer = settings.recipe.optimizer.name();
  constexpr double kGibibyte = 1 << 30;
  // The weights, one gradient and the optimizer's state. Activations come on top.
  const int copies = optimizer == "sgd" ? 2 : optimizer.starts_with("adam") ? 4 : 3;
  std::int64_t trained = models::parameter_count(model.spec);
  double bytes = 0;
  if (model.spec.lora.rank > 0 && origin) {
    for (const auto& [path, x] : tree_to_named(origin->network)) {
      if (nn::is_lora_path(path)) continue;
      trained -= x.size();
      bytes += static_cast<double>(x.nbytes());
    }
  }
  bytes += static_cast<double>(trained) * copies * sizeof(float);
  const int sharers = settings.trainer.mesh.splits_state() || settings.plans_mesh ? process_count() : 1;
  const auto present = static_cast<double>(detail::usable_memory());
  if (present > 0 && bytes / sharers > present) {
    throw OutOfMemory(fmt::format(
        "out of memory: training {} needs at least {:.1f} GiB, and this machine has {:.1f} GiB. {}, or see "
        "`shoal plan`.",
        count_of(models::parameter_count(model.spec), "parameter"), bytes / sharers / kGibibyte,
        present / kGibibyte,
        settings.init.empty() || model.spec.lora.rank > 0 ? "Choose smaller sizes" : "Pass --lora 8"));
  }
}

/// Throws for a size of `model` that the weights of `origin` cannot have.
void check_same_sizes(const SavedModel& model, const Origin& origin, const std::string& init) {
  const models::Family& family = models::find_family(model.spec.kind);
  models::Spec expected = origin.spec;
  expected.dropout = model.spec.dropout;
  // A model of characters gains the token that ends a completion, and one of images may get a new head.
  if (origin.vocabulary || !family.head.empty()) expected.outputs = model.spec.outputs;
  if (!family.head.empty()) expected.input = model.spec.input;
  // Only the weights of positions depend on the length of the sequences.
  if (!family.has_positions) expected.context = model.spec.context;
  if (expected.lora.rank == 0) expected.lora = model.spec.lora;
  Metadata sizes = SavedModel{model.spec}.metadata();
  Metadata stored = SavedModel{expected}.metadata();
  for (const Metadata* all : {&stored, &sizes}) {
    for (const auto& [key, ignored] : Metadata(*all)) {
      if (sizes[key] == stored[key]) continue;
      fail("--init {} has {} {}, but this run has {}. Leave the sizes out: they come with the weights.", init,
           key, stored[key].empty() ? "none" : stored[key], sizes[key]);
    }
  }
}

bool has_other_classes(const SavedModel& model, const Origin& origin) {
  return !models::find_family(model.spec.kind).head.empty() && model.labels() != origin.labels();
}

void take_over(PreparedRun& run, const Origin& origin, const std::string& init) {
  SavedModel& model = run.model;
  check_same_sizes(model, origin, init);
  const bool has_new_head = has_other_classes(model, origin);
  if (model.spec.lora.rank > 0) {
    if (has_new_head || model.spec.outputs != origin.spec.outputs)
      fail("this data needs new outputs, which the frozen weights of --lora cannot learn. Leave --lora out.");
    model.base_checksum = origin.base_checksum.empty() ? checksum_as_base(origin) : origin.base_checksum;
  }
  NamedArrays trained = tree_to_named(origin.network);
  const std::string head = models::find_family(model.spec.kind).head + '.';
  if (has_new_head) {
    std::erase_if(trained, [&](const auto& weight) { return weight.first.starts_with(head); });
    run.data.description +=
        "\n  The starting weights know other classes, so their output layer is made anew.";
  }
  Arrays leaves = tree_leaves(model.network);
  const std::vector<std::string> paths = tree_paths(model.network);
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    if (!trained.contains(paths[i])) continue;
    const Array& weight = trained.at(paths[i]);
    if (weight.ndim() == 4 && weight.shape() != leaves[i].shape())
      fail("--init {} is for images of {} channels. Pass such images.", init, weight.shape(2));
    leaves[i] = weight.shape() == leaves[i].shape()
                    ? weight
                    : dynamic_update_slice(leaves[i], astype(weight, leaves[i].dtype()),
                                           Arrays(weight.ndim(), Array(0)));
  }
  model.network = tree_unflatten(model.network, std::move(leaves));
}

}  // namespace

void initialize(PreparedRun& run, const RunSettings& settings, const std::optional<Origin>& origin) {
  check_validates(run.data);
  check_memory(run.model, settings, origin);
  run.model.initialize(settings.trainer.seed);
  if (origin) take_over(run, *origin, settings.init);
}

}  // namespace shoal::tasks
