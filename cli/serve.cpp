// `shoal serve`: keeps a server on the newest weights of its folders.

#include "shoal/serve.h"

#include <csignal>
#include <cstdlib>
#include <thread>

#include <sys/resource.h>

#include "model_set.h"
#include "output.h"
#include "shoal/trainer.h"

namespace shoal::cli {
namespace {

constexpr std::chrono::milliseconds kTick{50};
constexpr int kTicksPerLook = 10;

/// The usual soft limit is for programs that use select(), and would allow under a thousand connections.
void allow_many_files() {
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
}

serve::ServerOptions options_of(const ServeArguments& arguments, const Hardware& hardware) {
  serve::ServerOptions options{arguments.name, arguments.host, arguments.port};
  const char* const variable = std::getenv("SHOAL_SERVE_TOKEN");
  options.token = arguments.token.value_or(variable == nullptr ? "" : variable);
  if (arguments.token && options.token.empty())
    refuse("--token is empty. Give a secret, or leave the flag out.");
  if (arguments.max_batch > 0) options.max_batch = arguments.max_batch;
  if (arguments.max_queue > 0) options.max_queue = arguments.max_queue;
  if (arguments.max_body.bytes > 0) options.max_body = arguments.max_body.bytes;
  if (hardware.timeout_seconds > 0) options.timeout = Seconds(hardware.timeout_seconds);
  return options;
}

class Publisher {
 public:
  Publisher(serve::Server& server, const ModelArguments& arguments, std::vector<Device> devices,
            const WaitLimit& wait)
      : server_(server),
        arguments_(arguments),
        devices_(std::move(devices)),
        options_(ensemble_options(arguments, devices_, wait)) {
    publish(ModelFolders(arguments));
  }

  /// Weights that cannot be served are reported once, and the version before stays.
  void look_for_news() {
    try {
      const ModelFolders folders(arguments_);
      if (const std::optional<std::string> stamp = folders.stamp(); stamp && stamp != stamp_)
        publish(folders);
    } catch (const Cancelled&) {
      throw;
    } catch (const std::exception& error) {
      if (std::exchange(complaint_, error.what()) != error.what())
        print_log(fmt::format("warning: version {} stays: {}", version_, error.what()));
    }
  }

 private:
  void publish(const ModelFolders& folders) {
    stamp_ = folders.stamp();
    const ModelSet models = load_models(folders);
    const std::int64_t version = folders.version.value_or(version_ + 1);
    if (const BuiltIn& first = models.front().model; first.vocabulary && is_alone(models, arguments_)) {
      server_.publish(version, {first.spec, first.network, *first.vocabulary}, devices_);
    } else {
      server_.publish(version, members_of(models), options_);
    }
    version_ = version;
    complaint_.clear();
    print_log(fmt::format(
        "Serving version {}: {}.", version,
        models.size() == 1 ? models.front().name : fmt::format("an ensemble of {}", models.size())));
  }

  serve::Server& server_;
  const ModelArguments& arguments_;
  std::vector<Device> devices_;
  serve::EnsembleOptions options_;
  std::int64_t version_ = 0;
  std::optional<std::string> stamp_;
  std::string complaint_;
};

}  // namespace

void serve_model(const ServeArguments& arguments, const Hardware& hardware) {
  std::signal(SIGPIPE, SIG_IGN);
  allow_many_files();
  const std::vector<Device> devices = hardware.start();
  const StopSignals signals;
  // It listens before it loads, so a port that is taken shows at once.
  serve::Server server(options_of(arguments, hardware));
  try {
    Publisher publisher(server, arguments.models, devices, {.cancellation = signals.token()});
    print_result(server.url() + '\n');
    for (int tick = 0; !signals.token().cancelled(); tick = (tick + 1) % kTicksPerLook) {
      std::this_thread::sleep_for(kTick);
      if (tick == 0) publisher.look_for_news();
    }
  } catch (const Cancelled&) {
    print_log("The loading is given up.");
  }
  print_log("Answering the requests under way, and then stopping.");
  server.drain();
}

}  // namespace shoal::cli
