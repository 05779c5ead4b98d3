#include "parameter_server/server_exchange.h"

#include <algorithm>
#include <bit>

#include "io/graph_codec.h"
#include "ops/rules.h"
#include "train/compression.h"

namespace shoal::detail {
namespace {

ShardPlan plan_for(const TrainStep& train_step, int servers) {
  const GraphPtr update = train_step.update_graph();
  const Types types = update->input_types();
  const std::size_t variables = update->outputs().size();
  Mask common(types.size());
  for (std::size_t i = train_step.leaves().size(); i < variables; ++i) common[i] = types[i].rank() == 0;
  // The loss, the count and the examples follow the gradients.
  std::fill_n(common.begin() + variables + std::ranges::count(train_step.trained(), true), 3, true);
  return {update, common, servers};
}

/// Those of `rows` that are in the piece, counted from its start.
Array rows_within(const ShardPlan::Piece& piece, const std::vector<std::int32_t>& rows) {
  const RowRange range = piece.rows.value_or(RowRange{0, INT64_MAX});
  std::vector<std::int32_t> within;
  for (const std::int32_t row : rows) {
    if (row >= range.begin && row < range.end) within.push_back(static_cast<std::int32_t>(row - range.begin));
  }
  return array(within);
}

}  // namespace

ServerExchange::ServerExchange(TrainStep& train_step, const TrainerOptions& options, int servers)
    : train_step_(train_step),
      compression_(options.compress),
      embeddings_(train_step, options.devices),
      plan_(plan_for(train_step, servers)) {
  for (std::size_t leaf = 0; leaf < train_step.leaves().size(); ++leaf) {
    if (train_step.trained()[leaf]) parameters_.push_back(leaf);
  }
}

void ServerExchange::install(ParameterClient& client, const wire::Rules& rules) const {
  const Arrays variables = train_step_.variables();
  std::vector<ParameterClient::WithValues<wire::Install>> installs(shards());
  for (std::size_t shard = 0; shard < installs.size(); ++shard) {
    auto& [message, values] = installs[shard];
    for (const ShardPlan::Piece& piece : plan_.shards()[shard].variables)
      values.emplace_back(piece.of(variables[piece.index]));
    message.set_variables(values.size());
    *message.mutable_update() = encode(Flow(plan_.update_of(shard)), values);
    if (std::optional<Graph> norm = plan_.norm_of(shard))
      *message.mutable_norm() = encode(Flow(std::move(*norm)), values);
  }
  *installs.front().message.mutable_rules() = rules;
  client.install(installs);
}

Arrays ServerExchange::assemble(Arrays all, const std::vector<Arrays>& by_shard) const {
  std::map<std::size_t, Arrays> slices;
  for (std::size_t shard = 0; shard < by_shard.size(); ++shard) {
    for (std::size_t i = 0; i < by_shard[shard].size(); ++i) {
      const ShardPlan::Piece& piece = plan_.shards()[shard].variables[i];
      if (piece.index < all.size() && (piece.rows || !slices.contains(piece.index)))
        slices[piece.index].push_back(by_shard[shard][i]);
    }
  }
  for (const auto& [index, parts] : slices)
    all[index] = parts.size() == 1 ? parts.front() : concatenate(parts);
  return all;
}

Arrays ServerExchange::fetch(ParameterClient& client) const {
  std::vector<ParameterClient::Selection> selections;
  for (const ShardPlan::Shard& shard : plan_.shards())
    selections.push_back({static_cast<std::uint32_t>(shard.variables.size())});
  return assemble(train_step_.variables(), client.pull(selections).variables);
}

std::pair<Arrays, std::int64_t> ServerExchange::pull(ParameterClient& client, const RowsByLeaf& rows) const {
  const Arrays& snapshot = train_step_.leaves();
  std::vector<ParameterClient::Selection> selections;
  for (const ShardPlan::Shard& shard : plan_.shards()) {
    ParameterClient::Selection& selection = selections.emplace_back();
    for (const ShardPlan::Piece& piece : shard.variables) {
      if (piece.index >= snapshot.size() && selection.variables > 0) break;
      if (rows.contains(piece.index))
        selection.rows[selection.variables] = rows_within(piece, rows.at(piece.index));
      ++selection.variables;
    }
  }
  const ParameterClient::Pulled pulled = client.pull(selections);
  Arrays leaves = assemble(snapshot, pulled.variables);
  for (const auto& [leaf, wanted] : rows)
    leaves[leaf] = scatter_add(zeros_like(snapshot[leaf]), array(wanted), leaves[leaf]);
  return {std::move(leaves), pulled.version};
}

void ServerExchange::add_term(Staged& staged, std::size_t shard, const ShardPlan::Piece& piece,
                              const Array& term, const RowsByLeaf& rows) {
  using Kind = GradientCompression::Kind;
  const bool is_gradient = piece.index < parameters_.size();
  wire::Stage::Term& described = *staged.message.add_terms();
  described.set_scale(1);
  Array x = piece.of(term);
  if (is_gradient && rows.contains(parameters_[piece.index])) {
    const Array within = rows_within(piece, rows.at(parameters_[piece.index]));
    described.set_form(wire::Stage::ROWS);
    staged.values.emplace_back(within);
    x = take(x, within);
  } else if (is_gradient && compression_.kind() == Kind::topk && x.size() > 0) {
    std::vector<float>& rest = left_out_[{shard, piece.index}] = x.to_vector<float>();
    if (const auto earlier = residuals_.find({shard, piece.index}); earlier != residuals_.end())
      std::ranges::transform(rest, earlier->second, rest.begin(), std::plus());
    const auto [places, values] = take_largest(rest, compression_.amount());
    described.set_form(wire::Stage::PLACES);
    staged.values.emplace_back(places);
    x = values;
  }
  if (is_gradient && (compression_.kind() == Kind::fp16 || compression_.kind() == Kind::bf16)) {
    // Near its mean, a sum is in the range of f16.
    described.set_scale(
        static_cast<double>(std::bit_ceil(static_cast<std::uint64_t>(train_step_.batches().batch()))));
    x = to_16_bits(x / described.scale(), compression_.kind(), 1);
  }
  staged.values.emplace_back(std::move(x));
}

wire::Gradient ServerExchange::contribute(ParameterClient& client, std::int64_t part, std::int64_t step,
                                          RowRange rows) {
  const RowsByLeaf read = embeddings_.read_by(step, rows);
  const auto [leaves, version] = pull(client, read);
  TrainStep::Sums sums = train_step_.sums_at(leaves, step, rows);
  wire::Gradient gradient;
  gradient.set_ticket(random_id());
  gradient.set_part(part);
  gradient.set_version(version);
  gradient.set_loss(sums.loss.item<double>());
  gradient.set_count(sums.count.item<double>());

  // The terms are the inputs of the update that follow its variables.
  const Arrays gradients = std::exchange(sums.gradients, {});
  const Arrays terms = joined(gradients, tree_leaves(sums));
  std::vector<Staged> staged(shards());
  for (std::size_t shard = 0; shard < staged.size(); ++shard) {
    staged[shard].message.set_ticket(gradient.ticket());
    staged[shard].message.set_part(part);
    for (const ShardPlan::Piece& piece : plan_.shards()[shard].terms)
      add_term(staged[shard], shard, piece, terms[piece.index], read);
  }
  client.stage(staged);
  return gradient;
}

}  // namespace shoal::detail
