// For gpt2_check.py: the tokens and logits that Shoal gives some texts.

#include <algorithm>
#include <fstream>
#include <iostream>

#include "shoal/shoal.h"

namespace {

using namespace shoal;

/// Zero bytes separate the texts. Only the first few get logits, since those are large.
void probe(const models::LanguageModel& model, const char* texts_file, const char* out) {
  constexpr int kWithLogits = 4;
  std::ifstream texts(texts_file, std::ios::binary);
  Weights results;
  int index = 0;
  for (std::string text; std::getline(texts, text, '\0'); ++index) {
    const std::vector<std::int32_t> tokens = model.vocabulary.encode(text);
    if (model.vocabulary.decode(tokens) != text) throw Error("a text changed on its way through the tokens");
    const Array ids = array(tokens);
    results.arrays["ids." + std::to_string(index)] = ids;
    if (index >= kWithLogits) continue;
    auto pass = nn::Pass::evaluation();
    const Array window = slice_in_dim(ids, 0, std::min(ids.size(), model.spec.context), 0);
    results.arrays["logits." + std::to_string(index)] = model.network(reshape(window, {1, -1}), pass);
  }
  save_weights(out, results);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4 && argc != 5) {
    std::cerr << "usage: gpt2_probe FOLDER TEXTS OUT [RUN_WITH_OTHER_WEIGHTS]\n";
    return 2;
  }
  try {
    models::LanguageModel model = models::load_gpt2(argv[1]);
    if (argc == 5) model.network = tree_from_named(model.network, load_run(argv[4]).arrays);
    probe(model, argv[2], argv[3]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
