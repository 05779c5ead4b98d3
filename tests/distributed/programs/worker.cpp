// A user's program on the public API, with faults on request.
//
// Usage: test_worker train|embed|loop|sizes|extra|leave|throw [KEY=VALUE]...
// In a value, % stands for the rank.

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <thread>

#include <sys/socket.h>
#include <unistd.h>

#include "shoal/shoal.h"

namespace {

using namespace shoal;
using namespace std::chrono_literals;

class Arguments {
 public:
  explicit Arguments(std::span<char*> words)
      : rank_(std::getenv("SHOAL_RANK") ? std::getenv("SHOAL_RANK") : "0") {
    for (std::string word : words) {
      if (const std::size_t at = word.find('%'); at != std::string::npos) word.replace(at, 1, rank_);
      values_[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
    }
  }

  [[nodiscard]] std::string text(const std::string& key, const std::string& otherwise = "") const {
    return values_.contains(key) ? values_.at(key) : otherwise;
  }
  [[nodiscard]] int number(const std::string& key, int otherwise = 0) const {
    return std::stoi(text(key, std::to_string(otherwise)));
  }
  /// The number under "key" followed by this rank, such as die2=10.
  [[nodiscard]] int own(const std::string& key) const { return number(key + rank_); }

 private:
  std::string rank_;
  std::map<std::string, std::string> values_;
};

struct Points {
  Array positions, sides;
  SHOAL_FIELDS(positions, sides)
};

Points points(std::uint64_t seed, std::int64_t count) {
  const Array positions = random::normal(random::key(seed), {count, 16});
  return {positions, astype(sum(positions * sin(arange(16, DType::f32)), 1) > 0, DType::i32)};
}

struct Classifier {
  nn::Dense input, output;
  nn::BatchNorm norm;
  nn::Dropout dropout;
  SHOAL_FIELDS(input, output, norm, dropout)
};

nn::Loss loss(Classifier& model, const Points& batch, nn::Pass& pass) {
  return nn::cross_entropy(
      model.output(model.dropout(relu(model.norm(model.input(batch.positions), pass)), pass)), batch.sides);
}

/// The connected sockets of this process.
int connections() {
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
    sockaddr_storage peer{};
    socklen_t length = sizeof peer;
    const int descriptor = std::stoi(file.path().filename());
    if (::getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &length) == 0 &&
        peer.ss_family != AF_UNIX)
      ++count;
  }
  return count;
}

/// Trains for `steps`, or until the file "stop" appears.
template <class Model, class Loss, class Batch>
void fit(const Arguments& arguments, const Model& model, const Loss& objective,
         const optim::Optimizer& optimizer, const Batch& training, const Batch& validation,
         int validate_every) {
  const StopSignals signals;
  data::Source<Batch> source = data::from_arrays(training);
  std::atomic<std::int64_t> shards_read = 0;
  source.read = [&, read = source.read](data::Indices indices) {
    ++shards_read;
    std::this_thread::sleep_for(arguments.own("slow") * 1ms);
    return read(indices);
  };
  Trainer trainer(
      model, objective, optimizer, source,
      {.batch = arguments.number("batch", 48),
       .shards = arguments.number("shards", 6),
       .steps = arguments.number("steps", 1'000'000),
       .devices = {devices().front()},
       .mesh = {.tensor = arguments.number("tensor", 1),
                .zero = arguments.text("zero", "none"),
                .splits = arguments.number("tensor") > 0 ? TensorSplits().columns("input") : TensorSplits()},
       .out = arguments.text("out", "run"),
       .resume = arguments.number("resume") != 0,
       .checkpoint_every = arguments.number("save"),
       .eval_every = arguments.number("validate", validate_every),
       .patience = arguments.number("patience"),
       .wait = {.cancellation = signals.token()},
       .strategy = arguments.text("strategy", "sync"),
       .local = {arguments.number("local", 4), arguments.number("outer") != 0 ? 0.7 : 1,
                 arguments.number("outer") != 0 ? 0.5 : 0},
       .compress = arguments.text("compress", "none"),
       .servers = {arguments.number("staleness", -1), arguments.number("backups"),
                   arguments.number("replicas", 1), arguments.number("snapshot", 200)}});
  std::ofstream("in-step-" + std::to_string(::getpid())).put('\n');
  const bool spared = arguments.number("once") != 0 && std::string_view(std::getenv("SHOAL_RESTARTS")) != "0";
  std::int64_t messages = 0, most_messages = 0;
  int most_connections = 0;
  trainer.on_step([&](const StepReport& report) {
    if (arguments.number("traffic") != 0) {
      // The first step's count includes the start of the job.
      const std::int64_t before = std::exchange(messages, traffic_counters().messages_sent);
      if (report.step > 1) most_messages = std::max(most_messages, messages - before);
      most_connections = std::max(most_connections, connections());
    }
    if (report.step == arguments.own("die") && !spared) std::raise(SIGKILL);
    if (report.step == arguments.own("freeze") && !spared) std::raise(SIGSTOP);
    // As faulty memory would. On a CPU, the model shares the memory of the Trainer's.
    if (report.step == arguments.own("spoil"))
      const_cast<std::byte*>(tree_leaves(trainer.model()).front().memory().get())[3] ^= std::byte{1};
    if (report.step == arguments.own("pause")) std::this_thread::sleep_for(2500ms);
    if (process_index() == 0 && std::filesystem::exists("stop")) trainer.stop();
  });
  if (arguments.number("saves_first") != 0) trainer.save_checkpoint();
  trainer.fit(data::from_arrays(validation));
  std::cerr << "read " << shards_read << " shards\n";
  if (most_messages > 0)
    std::cerr << "at most " + std::to_string(most_connections) + " connections and " +
                     std::to_string(most_messages) + " messages a step\n";
}

/// `optimizer`, on a processor that gets every update wrong by `error`. Unless it is a restart, the process
/// dies at the `fatal`-th array that it updates.
optim::Optimizer miscomputed(const optim::Optimizer& optimizer, float error, int fatal) {
  static std::atomic<int> updates = 0;
  const CustomOp add_error(
      {.name = "add_error",
       .infer = [](const std::vector<ArraySpec>& inputs) { return inputs; },
       .kernel =
           [=](const HostInputs& in, const HostOutputs& out) {
             if (++updates == fatal && std::string_view(std::getenv("SHOAL_RESTARTS")) == "0")
               std::raise(SIGKILL);
             std::ranges::transform(in[0].values<float>(), out[0].values<float>().begin(),
                                    [&](float x) { return x + error; });
           }});
  return {[=](const NamedArrays& parameters) { return optimizer.init(parameters); },
          [=](const NamedArrays& gradients, const optim::State& state, const NamedArrays& parameters) {
            auto result = optimizer.update(gradients, state, parameters);
            for (auto& [name, update] : result.first) update = add_error({update})[0];
            return result;
          }};
}

void train(const Arguments& arguments) {
  const int width = arguments.number("width", 32);
  const Classifier model{nn::Dense::init(random::key(2 + arguments.own("weights")), 16, width),
                         nn::Dense::init(random::key(3), width, 2),
                         nn::BatchNorm::init(width),
                         {.rate = 0.1}};
  const optim::Optimizer adamw = optim::adamw(0.003 * (1 + arguments.own("rate")));
  fit(arguments, model, loss,
      arguments.number("faulty") != 0
          ? miscomputed(adamw, 1e-3F * arguments.own("faulty"), arguments.own("fatal"))
          : adamw,
      points(1 + arguments.own("data"), arguments.number("examples", 200)), points(9, 100), 7);
}

/// The loss is linear, so the weights show how often each example was trained on, in whatever order.
void embed(const Arguments& arguments) {
  const int rows = arguments.number("rows", 1 << 16);
  const auto linear = [](const nn::Embedding& model, const Array& ids) {
    return nn::Loss{sum(model(ids)), full({}, ids.size())};
  };
  const Array ids = random::randint(random::key(1), {480}, 0, rows);
  fit(arguments, nn::Embedding{zeros({rows, 16})}, linear, optim::sgd(1), ids, ids, 0);
}

/// A loop of one's own.
void loop(const Arguments& arguments) {
  const Points all = points(1, 64);
  const auto gradient = shard_sum(grad([](const Array& weights, const Points& rows) {
                                    return sum(square(matmul(rows.positions, weights) - rows.sides));
                                  }),
                                  {.shards = 8});
  const Array weights = distributed::run_steps(zeros({16}), 30, [&](const Array& now, std::int64_t step) {
    if (step + 1 == arguments.own("die")) std::raise(SIGKILL);
    return now - 0.001 * gradient(now, all);
  });
  if (process_index() != 0) return;
  for (const float weight : weights.to_vector<float>()) std::cout << std::hexfloat << weight << '\n';
}

void misbehave(const std::string& fault) {
  const bool culprit = process_index() == 1;
  const auto reduce = pmap([](const Array& x) { return psum(x, "i"); }, {.axis_name = "i"});
  if (culprit && fault == "leave") return;
  if (culprit && fault == "extra") distributed::barrier();
  if (fault == "throw") {
    shard_sum([](const Array& scale, const Array& rows) { return scale * sum(rows); }, {.shards = 3})
        .over_rows(ones({}), 3, [&](RowRange /*rows*/) {
          return culprit ? throw InvalidArgument("row 7 is bad.") : ones({1});
        });
  }
  reduce(ones({1, culprit && fault == "sizes" ? 98 : 100}));
}

}  // namespace

int main(int count, char** words) {
  try {
    distributed::initialize();
    const std::string task = words[1];
    const Arguments arguments(std::span(words, count).subspan(2));
    if (arguments.own("early") != 0 && std::string_view(std::getenv("SHOAL_RESTARTS")) == "0")
      std::raise(SIGKILL);
    while (arguments.own("held") != 0 && !std::filesystem::exists("go")) std::this_thread::sleep_for(10ms);
    task == "train"   ? train(arguments)
    : task == "embed" ? embed(arguments)
    : task == "loop"  ? loop(arguments)
                      : misbehave(task);
  } catch (const Error& error) {
    std::cerr << std::string(error.what()) + '\n';
    return dynamic_cast<const InvalidArgument*>(&error) != nullptr ? 2 : 1;
  }
}
