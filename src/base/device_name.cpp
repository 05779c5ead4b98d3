// Device names, by the grammar of TensorFlow's C++ parser.

#include <algorithm>
#include <cctype>
#include <charconv>
#include <memory>
#include <vector>

#include "base/fail.h"
#include "shoal/placement.h"

namespace shoal {
namespace {

bool is_open(const std::string& field) { return field.empty() || field == "*"; }

class NameReader {
 public:
  explicit NameReader(std::string_view text) : whole_(text), rest_(text == "/" ? "" : text) {}

  DeviceName read() {
    DeviceName name;
    while (!rest_.empty()) {
      if (skip("/job:")) {
        name.job = word();
      } else if (skip("/replica:")) {
        name.replica = number();
      } else if (skip("/task:")) {
        name.task = number();
      } else if (skip("/device:")) {
        const std::string type = word();
        name.type = type == "cpu" ? "CPU" : type == "gpu" ? "GPU" : type;
        name.index = skip(":") ? number() : std::nullopt;
      } else {
        name.type = skip("/cpu:") || skip("/CPU:")   ? "CPU"
                    : skip("/gpu:") || skip("/GPU:") ? "GPU"
                                                     : refuse();
        name.index = number();
      }
    }
    return name;
  }

 private:
  bool skip(std::string_view prefix) {
    const bool found = rest_.starts_with(prefix);
    if (found) rest_.remove_prefix(prefix.size());
    return found;
  }

  std::string word() {
    if (skip("*")) return "*";
    if (rest_.empty() || std::isalpha(static_cast<unsigned char>(rest_.front())) == 0) refuse();
    std::string text(rest_.begin(), std::ranges::find_if(rest_, [](unsigned char letter) {
                       return std::isalnum(letter) == 0 && letter != '_';
                     }));
    rest_.remove_prefix(text.size());
    return text;
  }

  std::optional<std::int64_t> number() {
    if (skip("*")) return std::nullopt;
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), value);
    if (error != std::errc() || rest_.front() == '-') refuse();
    rest_ = {end, rest_.end()};
    return value;
  }

  [[noreturn]] const char* refuse() const {
    detail::fail(
        "\"{}\" is not a device name. Write any parts of /job:NAME/task:N/cpu:N, or of the same with /gpu:N.",
        whole_);
  }

  std::string_view whole_, rest_;
};

}  // namespace

DeviceName DeviceName::parse(std::string_view text) { return NameReader(text).read(); }

DeviceName DeviceName::merged(const DeviceName& inner) const {
  return {inner.job.empty() ? job : inner.job, inner.replica ? inner.replica : replica,
          inner.task ? inner.task : task, inner.type.empty() ? type : inner.type,
          inner.index ? inner.index : index};
}

bool DeviceName::matches(const DeviceName& other) const {
  const auto same_word = [](const std::string& a, const std::string& b) {
    return is_open(a) || is_open(b) || a == b;
  };
  const auto same = [](const auto& a, const auto& b) { return !a || !b || a == b; };
  return same_word(job, other.job) && same(replica, other.replica) && same(task, other.task) &&
         same_word(type, other.type) && same(index, other.index);
}

std::string DeviceName::text() const {
  std::string text = job.empty() ? "" : "/job:" + job;
  if (replica) text += fmt::format("/replica:{}", *replica);
  if (task) text += fmt::format("/task:{}", *task);
  if (!type.empty() || index)
    text += fmt::format("/device:{}:{}", type.empty() ? "*" : type, index ? std::to_string(*index) : "*");
  return text;
}

PlacementFunction replica_device_setter(const ReplicaSetterOptions& options) {
  if (options.ps_tasks < 0)
    detail::fail("replica_device_setter: ps_tasks is {}. Use 0 or more.", options.ps_tasks);
  if (options.ps_tasks == 0) return {};
  // Each scope starts from its own copy of the loads, so a graph that is built again is placed alike.
  return
      [options, ps = DeviceName::parse(options.ps_device), worker = DeviceName::parse(options.worker_device),
       loads = std::vector<std::int64_t>(options.ps_tasks)](const OpInfo& op) mutable {
        if (!options.merge_devices && op.device != DeviceName()) return op.device;
        if (!op.is_variable) return worker.merged(op.device);
        DeviceName server = ps;
        if (!ps.job.empty() && (op.device.job.empty() || op.device.job == ps.job)) {
          const auto lightest = std::ranges::min_element(loads);
          *lightest += options.balance_by_size ? op.bytes : 1;
          server.task = lightest - loads.begin();
        }
        return server.merged(op.device);
      };
}

}  // namespace shoal
