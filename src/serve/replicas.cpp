#include "serve/replicas.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <utility>

#include "base/fail.h"
#include "serve/generation_calls.h"
#include "serve/messages.h"

namespace shoal::detail {
namespace {

class Batcher {
 public:
  Batcher(serve::Ensemble ensemble, std::int64_t max_batch, ServingMetrics& metrics)
      : ensemble_(std::move(ensemble)),
        max_batch_(max_batch),
        row_bytes_(element_count(signature().shape) * size_of(signature().dtype)),
        metrics_(metrics) {
    if (const DType dtype = signature().dtype;
        dtype != DType::u8 && dtype != DType::i32 && dtype != DType::f32 && signature().inputs.empty())
      fail("{} takes {}, which requests cannot carry. Let it take u8, i32 or f32.", ensemble_.names().front(),
           name_of(dtype));
    for (std::int64_t rows = 1; rows <= max_batch; rows = padded(rows) + 1) ensemble_(batch_of({}, rows));
  }

  void operator()(const ReplicaPool::NextCall& next) const {
    std::vector<std::pair<PendingCall*, PredictRequest>> mates;
    std::vector<std::byte> examples;
    std::int64_t rows = 0;
    // Bad requests count as a row, so that a stream of them cannot hold the good ones back.
    for (std::int64_t refused = 0; rows + refused < max_batch_;) {
      PendingCall* const call = next();
      if (call == nullptr) break;
      try {
        PredictRequest request = read_predict_request(call->body, signature());
        examples.insert(examples.end(), request.bytes.begin(), request.bytes.end());
        rows += request.rows;
        mates.emplace_back(call, std::move(request));
      } catch (const InvalidArgument&) {
        call->answer(answer_to_current_error());
        ++refused;
      }
    }
    if (mates.empty()) return;

    std::vector<std::string> missing;
    const std::vector<float> outputs = predict(examples, *mates.back().first, missing);
    std::span<const float> rest = outputs;
    for (const auto& [call, request] : mates) {
      if (call->abandoned.cancelled() && call == mates.back().first) break;
      const auto own = rest.first(request.rows * signature().outputs());
      rest = rest.subspan(own.size());
      metrics_.partial_answers += missing.empty() ? 0 : 1;
      call->answer({.body = predict_answer(request, signature(), own, missing)});
    }
  }

 private:
  [[nodiscard]] const serve::Signature& signature() const { return ensemble_.signature(); }
  [[nodiscard]] std::int64_t padded(std::int64_t rows) const {
    return std::min(max_batch_, static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(rows))));
  }

  [[nodiscard]] Array batch_of(std::span<const std::byte> examples, std::int64_t rows) const {
    Shape shape = signature().shape;
    shape.insert(shape.begin(), padded(rows));
    return Array::build(signature().dtype, shape, [&](std::span<std::byte> bytes) {
      std::fill(std::ranges::copy(examples, bytes.begin()).out, bytes.end(), std::byte{});
    });
  }

  /// Within the time of the `newest` call, so that none fails for the age of another. Only that call's rows
  /// reach beyond the first batch, and those are left out once it is abandoned.
  std::vector<float> predict(std::span<const std::byte> examples, const PendingCall& newest,
                             std::vector<std::string>& missing) const {
    std::vector<float> outputs;
    std::set<std::size_t> absent;
    while (!examples.empty()) {
      const std::int64_t rows = std::min(max_batch_, static_cast<std::int64_t>(examples.size() / row_bytes_));
      const serve::Prediction prediction =
          ensemble_(batch_of(examples.first(rows * row_bytes_), rows), newest.time_left());
      examples = examples.subspan(rows * row_bytes_);
      const std::vector<float> values = prediction.outputs.to_vector<float>();
      outputs.insert(outputs.end(), values.begin(), values.begin() + rows * signature().outputs());
      for (std::size_t member = 0; member < prediction.members.size(); ++member) {
        if (!prediction.members[member].defined()) absent.insert(member);
      }
      ++metrics_.batches;
      metrics_.rows += rows;
      if (newest.abandoned.cancelled()) break;
    }
    for (const std::size_t member : absent) missing.push_back(ensemble_.names()[member]);
    return outputs;
  }

  serve::Ensemble ensemble_;
  std::int64_t max_batch_;
  std::size_t row_bytes_;
  ServingMetrics& metrics_;
};

class TextBatcher {
 public:
  TextBatcher(const models::LanguageModel& model, const std::vector<Device>& devices,
              serve::ServerOptions options, std::function<bool()> is_ending, ServingMetrics& metrics)
      : generator_(model, devices),
        options_(std::move(options)),
        is_ending_(std::move(is_ending)),
        metrics_(metrics) {
    // This shows a model that cannot generate before it takes another's place.
    generator_.add({.length = 1});
    generator_.step().at(0).check();
  }

  void serve(const ReplicaPool::NextCall& next) {
    try {
      for (admit(next); !texts_.empty(); admit(next)) step();
    } catch (...) {
      for (const auto& [id, text] : std::exchange(texts_, {})) generator_.remove(id);
      throw;
    }
  }

 private:
  struct Text {
    PendingCall* call;
    std::unique_ptr<GenerationCall> protocol;
  };

  void admit(const ReplicaPool::NextCall& next) {
    // Bad requests count too, so that a stream of them cannot hold the texts back.
    for (std::int64_t count = std::ssize(texts_); count < options_.max_batch; ++count) {
      PendingCall* const call = next();
      if (call == nullptr) return;
      try {
        auto protocol = call->path == kChatRoute || call->path == kCompletionRoute
                            ? read_openai_call(call->path, call->body, options_.name)
                            : read_generate_call(call->body);
        const std::int64_t id = generator_.add(protocol->request);
        texts_.emplace(id, Text{call, std::move(protocol)});
      } catch (const InvalidArgument&) {
        call->answer(answer_to_current_error());
      }
    }
  }

  void step() {
    const std::vector<models::TextUpdate> updates = generator_.step();
    ++metrics_.batches;
    metrics_.rows += std::ssize(updates);
    for (const models::TextUpdate& update : updates) {
      const auto& [call, protocol] = texts_.at(update.id);
      if (update.end != models::TextUpdate::End::not_yet) metrics_.tokens += update.new_tokens;
      try {
        update.check();
        if (std::optional<HttpResponse> answer = protocol->answer_to(update))
          call->answer(std::move(*answer));
      } catch (const Diverged&) {
        call->answer(answer_to_current_error());
      }
    }
    std::erase_if(texts_, [&](const auto& entry) {
      const auto& [call, protocol] = entry.second;
      if (protocol->streams && !is_ending_())
        call->deadline = std::chrono::steady_clock::now() + options_.timeout;
      if (call->abandoned.cancelled() || call->time_left().timeout.count() < 0)
        call->answer(HttpResponse::error(
            HttpStatus::timed_out,
            "the text took longer than the server's time-out. Ask for fewer tokens, or for a stream."));
      if (!call->respond) generator_.remove(entry.first);
      return !call->respond;
    });
  }

  models::TextGenerator generator_;
  serve::ServerOptions options_;
  std::function<bool()> is_ending_;
  ServingMetrics& metrics_;
  std::map<std::int64_t, Text> texts_;
};

}  // namespace

ReplicaPool::Serve predicting_replica(const serve::Ensemble& ensemble, std::int64_t max_batch,
                                      ServingMetrics& metrics) {
  return Batcher(ensemble, max_batch, metrics);
}

ReplicaPool::Serve generating_replica(const models::LanguageModel& model, const std::vector<Device>& devices,
                                      const serve::ServerOptions& options, std::function<bool()> is_ending,
                                      ServingMetrics& metrics) {
  return std::bind_front(&TextBatcher::serve, std::make_shared<TextBatcher>(model, devices, options,
                                                                            std::move(is_ending), metrics));
}

}  // namespace shoal::detail
