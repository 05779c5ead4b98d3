// The `shoal` command: its flags and its exit statuses.

#include <csignal>
#include <exception>
#include <filesystem>
#include <map>
#include <memory>
#include <new>

#include <CLI/CLI.hpp>

#include "commands.h"
#include "help_examples.h"
#include "output.h"

namespace shoal::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;
/// Plus the signal's number, as shells report it.
constexpr int kSignalled = 128;

/// Adds the flag for a row of a table. `name` is as the parser spells it, and `takes_many` is for an operand
/// that may be repeated.
void add_flag(CLI::App& command, const SettingInfo& row, const std::string& name, bool takes_many,
              const std::function<void(Setting)>& set) {
  CLI::Option* option = nullptr;
  if (row.is_switch) {
    option =
        command.add_flag_function(name, [set](std::int64_t count) { set(count > 0); }, row.description());
  } else if (takes_many) {
    option =
        command.add_option_function<std::vector<std::string>>(name, set, row.description())->type_name("");
  } else if (row.is_repeatable) {
    option = command.add_option_function<std::vector<std::string>>(name, set, row.description())
                 ->type_name(row.placeholder)
                 ->allow_extra_args(false);
  } else {
    option = command.add_option_function<std::string>(name, set, row.description())
                 ->type_name(row.is_positional ? "" : row.placeholder)
                 ->take_last();
    // A list may come in several flags.
    if (row.placeholder.ends_with(",...")) option->join(',');
  }
  option->required(row.is_required);
  if (!row.group.empty()) option->group(row.group);
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "shoal " SHOAL_VERSION);
    app_.get_formatter()->label("SUBCOMMAND", "COMMAND");
    app_.require_subcommand(0, 1);
    app_.footer(help_example(""));

    SettingsTable<tasks::Hardware> device_settings;
    for (const char* name : {"devices", "threads"})
      device_settings.add(*tasks::hardware_settings("").find(name));
    add("devices", "List the devices", device_settings, list_devices);
    add("train", "Train a built-in model", tasks::train_settings(),
        [this](const auto& options) { signal_ = cli::train(options); });
    add("sweep", "Try many settings, one training on each device", tasks::sweep_settings(),
        [this](const auto& options) { signal_ = run_sweep(options); })
        .add_flag("--resume")
        ->description("As without it: a sweep always goes on from what its folder holds");
    add("eval", "Measure the loss and accuracy of a model or an ensemble", tasks::evaluate_settings(),
        [this](const auto& options) { eval(options, json_); }, {{"model", "DIR,--init"}})
        .add_flag("--json", json_, "Print one JSON object");
    add("predict", "Predict for each row or image, as CSV", tasks::predict_settings(), predict);
    add("generate", "Continue a text", tasks::generate_settings(), generate, {{"model", "DIR,--init"}});
    add("serve", "Serve a model or an ensemble, with the APIs of TensorFlow Serving and OpenAI",
        tasks::serve_settings(), serve_model);
    add("bench", "Time a training step", tasks::bench_settings(), [this](const auto& options) {
      bench(options, json_);
    }).add_flag("--json", json_, "Print one JSON object");
    add("server", "Serve as one task of a cluster", server_settings(), server);
    add("launch", "Run a program as several workers", launch_settings(),
        [this](const auto& arguments) { status_ = launch(arguments); }, {{"workers", "-n,--workers"}});
    add("plan", "Predict memory and speed for each layout, with no data", tasks::plan_settings(),
        [this](const auto& options) { cli::plan(options, json_); })
        .add_flag("--json", json_, "Print one JSON object for each layout");
    add("report", "Write one HTML page on runs or a sweep", tasks::report_settings(), write_report);
    add("export", "Write a gpt or a llama as a folder that transformers or PEFT loads",
        tasks::export_settings(), export_model);
  }

  int run(int count, const char* const* words) {
    try {
      app_.parse(count, words);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      const auto chosen = app_.get_subcommands();
      // The parser would list such words backwards, and only once nothing else is missing.
      const std::vector<std::string> unknown = app_.remaining(/*recurse=*/true);
      if (std::error_code ignored;
          !unknown.empty() && std::filesystem::is_regular_file(unknown.back(), ignored)) {
        refuse("\"{}\" is not expected. For many files, put the pattern in quotes: --data 'parts/*.csv'.",
               unknown.back());
      }
      refuse("{}. See `shoal {}--help`.",
             unknown.empty() ? error.what() : fmt::format("\"{}\" is not expected", unknown.front()),
             chosen.empty() ? "" : chosen.front()->get_name() + " ");
    }
    if (app_.get_subcommands().empty()) {
      print_log(app_.help());
      return kBadUsage;
    }
    return signal_ == 0 ? status_ : kSignalled + signal_;
  }

 private:
  /// Adds a command with a flag for each row of `table`. `spellings` has the rows that go by several names.
  template <class Options, class Action>
  CLI::App& add(const char* name, const char* help, const SettingsTable<Options>& table, Action action,
                const std::map<std::string, std::string>& spellings = {}) {
    const auto options = std::make_shared<Options>();
    CLI::App& command = *app_.add_subcommand(name, help)
                             ->group("Commands")
                             ->footer(help_example(name))
                             ->callback([options, action] { action(*options); });
    for (const auto& row : table.rows()) {
      const std::string flag = row.is_positional ? row.placeholder : "--" + row.name;
      add_flag(command, row, spellings.contains(row.name) ? spellings.at(row.name) : flag,
               row.is_positional && std::holds_alternative<std::vector<std::string>>(row.get(*options)),
               [options, row, flag](Setting value) { row.set(*options, std::move(value), flag); });
    }
    return command;
  }

  CLI::App app_{"Shoal trains neural networks on many devices, with the same result on any number of them.",
                "shoal"};
  bool json_ = false;
  int signal_ = 0, status_ = 0;
};

int complain(std::string_view message, int status) {
  print_log(fmt::format("shoal: {}", message));
  return status;
}

int run(int count, const char* const* words) {
  // A limit on file size then fails a write, as a full disk does, instead of killing the process.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return CommandLine().run(count, words);
  } catch (const InvalidArgument& error) {
    return complain(error.what(), kBadUsage);
  } catch (const std::bad_alloc&) {
    return complain("out of memory. Use a smaller --batch, model or data set.", kFailed);
  } catch (const std::exception& error) {
    return complain(error.what(), kFailed);
  }
}

}  // namespace
}  // namespace shoal::cli

int main(int count, char** words) { return shoal::cli::run(count, words); }
