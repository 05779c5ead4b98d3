#pragma once

// The names that the manual's snippets use without defining them. They are only declared, since nothing
// links.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "shoal/shoal.h"

namespace manual {

using namespace shoal;

struct Model {
  nn::Dense layer;
  SHOAL_FIELDS(layer)

  static Model init(const Array& key);
};

extern Array x, y, key, images, kernel, rows, weights, state, positions_in_global_batch;
extern int i;
extern std::int64_t step;
extern Model model;
extern optim::Optimizer optimizer;
extern data::Source<data::Examples> source, validation;
extern Trainer<Model, data::Examples> trainer;
extern TrainerOptions options;
nn::Loss loss(const Model& model, const data::Examples& batch);

namespace datasets_page {
using namespace shoal::data;
extern Dataset batches;
void train_on(const Element& batch);
}  // namespace datasets_page

namespace distributed_page {
Array summed_loss(const Array& weights, const Array& batch);
Array batch_of(std::int64_t step);
}  // namespace distributed_page

namespace layers_page {
extern models::Network network;
extern std::vector<std::int32_t> prompt_tokens;
}  // namespace layers_page

namespace transforms_page {
struct Line {
  Array weight, bias;
  SHOAL_FIELDS(weight, bias)
};
struct Batch {
  Array x, y;
  SHOAL_FIELDS(x, y)
};
extern Line line;
extern Batch batch;
extern Arrays batches;
Array loss(const Line& line, const Array& x, const Array& y);
Array summed_loss(const Line& line, const Batch& rows);
Array update(const Array& state, const Array& batch);
}  // namespace transforms_page

}  // namespace manual
