// Writing the bodies of answers.

#include <cmath>
#include <iterator>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "data/tabular/plan.h"
#include "serve/generation_calls.h"
#include "serve/http.h"
#include "serve/json_values.h"
#include "serve/messages.h"

namespace shoal::detail {
namespace {

using OrderedJson = nlohmann::ordered_json;

/// With an open first axis. As in protobuf's JSON, 64-bit numbers are texts.
OrderedJson tensor_info(const std::string& name, const char* dtype, const Shape& row) {
  OrderedJson dimensions = OrderedJson::array({{{"size", "-1"}, {"name", ""}}});
  for (const std::int64_t extent : row)
    dimensions.push_back({{"size", std::to_string(extent)}, {"name", ""}});
  return {{"dtype", dtype}, {"tensor_shape", {{"dim", dimensions}, {"unknown_rank", false}}}, {"name", name}};
}

OrderedJson metadata_of(const std::string& name, std::int64_t version, const OrderedJson& inputs,
                        const OrderedJson& outputs, const char* method) {
  OrderedJson answer{
      {"model_spec", {{"name", name}, {"signature_name", ""}, {"version", std::to_string(version)}}}};
  answer["metadata"]["signature_def"]["signature_def"]["serving_default"] = {
      {"inputs", inputs}, {"outputs", outputs}, {"method_name", method}};
  return answer;
}

const char* tensorflow_name(DType dtype) {
  switch (dtype) {
    case DType::boolean:
      return "DT_BOOL";
    case DType::u8:
      return "DT_UINT8";
    case DType::i32:
      return "DT_INT32";
    case DType::u32:
      return "DT_UINT32";
    case DType::i64:
      return "DT_INT64";
    case DType::f16:
      return "DT_HALF";
    case DType::bf16:
      return "DT_BFLOAT16";
    case DType::f64:
      return "DT_DOUBLE";
    default:
      return "DT_FLOAT";
  }
}

Shape answer_shape(const serve::Signature& signature) {
  return signature.labels.empty() ? signature.output_shape : Shape{signature.outputs()};
}

/// Appends the first elements of `values` as nested lists, and takes them off it.
void append_nested(std::string& text, std::span<const std::int64_t> shape, std::span<const float>& values,
                   const serve::Signature& signature) {
  if (shape.empty()) {
    const double value = signature.table && signature.labels.empty()
                             ? signature.table->to_value(values.front())
                             : values.front();
    values = values.subspan(1);
    // In a table's units, a value may have more digits than the model's float.
    const char* format = !std::isfinite(value)                         ? "null"
                         : signature.table && signature.labels.empty() ? "{}"
                                                                       : "{:.9g}";
    fmt::format_to(std::back_inserter(text), fmt::runtime(format), value);
    return;
  }
  text += '[';
  for (std::int64_t i = 0; i < shape.front(); ++i) {
    if (i > 0) text += ',';
    append_nested(text, shape.subspan(1), values, signature);
  }
  text += ']';
}

OrderedJson inputs_of(const serve::Signature& signature) {
  OrderedJson inputs = OrderedJson::object();
  for (const serve::NamedInput& input : signature.inputs)
    inputs[input.name] = tensor_info(input.name, tensorflow_name(input.dtype), input.shape);
  if (!signature.table) {
    if (inputs.empty())
      inputs["inputs"] = tensor_info("inputs", tensorflow_name(signature.dtype), signature.shape);
    return inputs;
  }
  for (const ColumnPlan& column : signature.table->plan().columns)
    inputs[column.name] =
        tensor_info(column.name, column.kind == ColumnPlan::Kind::number ? "DT_DOUBLE" : "DT_STRING", {});
  return inputs;
}

}  // namespace

HttpResponse HttpResponse::error(HttpStatus status, std::string_view message) {
  return {status, text_of({{"error", message}}) + '\n'};
}

std::string predict_answer(const PredictRequest& request, const serve::Signature& signature,
                           std::span<const float> outputs, const std::vector<std::string>& missing) {
  std::string text = request.by_rows ? R"({"predictions":)" : R"({"outputs":)";
  Shape shape = answer_shape(signature);
  shape.insert(shape.begin(), request.rows);
  append_nested(text, shape, outputs, signature);
  if (!request.warnings.empty()) text += R"(,"warnings":)" + text_of(request.warnings);
  return text + (missing.empty() ? "" : R"(,"missing_members":)" + text_of(missing)) + "}\n";
}

std::string status_answer(std::int64_t version, bool is_available, const std::string& openai_name) {
  const OrderedJson status{{"error_code", is_available ? "OK" : "UNAVAILABLE"},
                           {"error_message", is_available ? "" : "no replica is running."}};
  const OrderedJson entry{{"version", std::to_string(version)},
                          {"state", is_available ? "AVAILABLE" : "LOADING"},
                          {"status", status}};
  OrderedJson answer{{"model_version_status", OrderedJson::array({entry})}};
  if (!openai_name.empty()) answer.update(OrderedJson::parse(openai_models_answer(openai_name))["data"][0]);
  return text_of(answer) + '\n';
}

std::string predict_metadata(const std::string& name, std::int64_t version, const serve::Signature& signature,
                             const std::vector<std::string>& members) {
  const char* output = signature.labels.empty() ? "value" : "probabilities";
  OrderedJson answer = metadata_of(name, version, inputs_of(signature),
                                   {{output, tensor_info(output, "DT_FLOAT", answer_shape(signature))}},
                                   "tensorflow/serving/predict");
  answer["metadata"]["labels"] = signature.labels;
  answer["metadata"]["members"] = members;
  return text_of(answer) + '\n';
}

std::string generate_metadata(const std::string& name, std::int64_t version) {
  return text_of(metadata_of(name, version, {{"prompt", tensor_info("prompt", "DT_STRING", {})}},
                             {{"text", tensor_info("text", "DT_STRING", {})}}, "shoal/serving/generate")) +
         '\n';
}

}  // namespace shoal::detail
