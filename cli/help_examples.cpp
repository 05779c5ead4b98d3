#include "help_examples.h"

#include <map>

namespace shoal::cli {

std::string help_example(const std::string& command) {
  static const std::map<std::string, std::string> kExamples{{"", R"(
  shoal train cnn --data /usr/share/datasets/fashion-mnist --out runs/cnn
  shoal eval runs/cnn --data /usr/share/datasets/fashion-mnist

`shoal COMMAND --help` lists a command's flags.)"},
                                                            {"bench", R"(
  shoal bench gpt-tiny --devices 2 --json)"},
                                                            {"devices", R"(
  shoal devices --devices 4)"},
                                                            {"eval", R"(
  shoal eval runs/cnn --data /usr/share/datasets/fashion-mnist
  shoal eval runs/search --best 3 --data /usr/share/datasets/fashion-mnist)"},
                                                            {"export", R"(
  shoal export runs/tuned --out merged)"},
                                                            {"generate", R"(
  shoal generate runs/gpt --prompt "Once upon" --length 200 --temperature 0.8)"},
                                                            {"launch", R"(
  shoal launch -n 3 -- shoal train mlp --data images --out runs/mlp --shards 6)"},
                                                            {"plan", R"(
  shoal plan gpt-300m --devices 8 --device-memory 32GiB --hosts 2 --bandwidth 10Gbit)"},
                                                            {"predict", R"(
  shoal predict runs/churn --data new.csv --id customer > predictions.csv)"},
                                                            {"report", R"(
  shoal report runs/mlp runs/cnn --out report.html)"},
                                                            {"serve", R"(
  shoal serve runs/mlp --name mlp --port 8501
  curl localhost:8501/v1/models/mlp/metadata)"},
                                                            {"server", R"(
  shoal server --cluster '{"ps": ["127.0.0.1:2222"], "worker": ["127.0.0.1:2223"]}' --job ps --task 0)"},
                                                            {"sweep", R"(
  shoal sweep search.toml --out runs/search

where search.toml holds:
  model = "mlp"
  data = "/usr/share/datasets/fashion-mnist"

  [sweep]
  trials = 12     # Drawn at random; leave it out for the whole grid.
  rungs = 3       # Successive halving.

  [space]
  lr = { log = [1e-4, 1e-2] }
  dropout = { linear = [0.0, 0.3] }
  hidden = [[256], [512, 256]])"},
                                                            {"train", R"(
  shoal train cnn --data /usr/share/datasets/fashion-mnist --out runs/cnn --epochs 3
  shoal train mlp --data customers.csv --target churned --out runs/churn
  shoal train gpt-tiny --data book.txt --out runs/gpt)"}};
  return "Example:" + kExamples.at(command);
}

}  // namespace shoal::cli
