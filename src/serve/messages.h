#pragma once

// The JSON of TensorFlow Serving's REST API. What a request gets wrong throws InvalidArgument.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/ensemble.h"

namespace shoal::detail {

struct PredictRequest {
  /// Whether it has "instances", and not "inputs".
  bool by_rows = true;
  std::int64_t rows = 0;
  /// The examples, as the signature has them.
  std::vector<std::byte> bytes{};
  /// For the answer.
  std::vector<std::string> warnings{};
};
PredictRequest read_predict_request(std::string_view body, const serve::Signature& signature);
/// `missing` names the members that did not answer.
std::string predict_answer(const PredictRequest& request, const serve::Signature& signature,
                           std::span<const float> outputs, const std::vector<std::string>& missing);

/// OpenAI's clients ask at the same route for a model of text, which has an `openai_name`.
std::string status_answer(std::int64_t version, bool is_available, const std::string& openai_name);
std::string predict_metadata(const std::string& name, std::int64_t version, const serve::Signature& signature,
                             const std::vector<std::string>& members);
std::string generate_metadata(const std::string& name, std::int64_t version);

}  // namespace shoal::detail
