// Checking and counting a model before any memory goes into it.

#include <cstdint>
#include <string_view>

#include <fmt/core.h>

#include "shoal/error.h"
#include "shoal/models.h"

namespace shoal::models {
namespace {

// Both catch slips of the keyboard, which would otherwise fill the memory piece by piece.
constexpr std::int64_t kMaxLayers = 10'000;
constexpr double kMaxParameters = 1e15;

/// Counts in double, which is exact up to kMaxParameters and cannot overflow beyond it.
double real(std::int64_t size) { return static_cast<double>(size); }
double dense_count(double inputs, double outputs) { return (inputs + 1) * outputs; }

void check_size(const Spec& spec, std::string_view name, std::int64_t size, bool used) {
  if (used && size < 1)
    throw InvalidArgument(fmt::format("{}: {} is {}. Make it at least 1.", spec.kind, name, size));
  if (!used && size != 0) {
    throw InvalidArgument(
        fmt::format("{}: {} is {}, but this model has no such size. Leave it out.", spec.kind, name, size));
  }
}

void check_sizes(const Spec& spec) {
  const bool cnn = spec.kind == "cnn";
  const bool text = spec.reads_text();
  if (!cnn && !text && spec.kind != "linear" && spec.kind != "mlp") {
    throw InvalidArgument(fmt::format(
        "There is no model of the kind \"{}\". Choose linear, mlp, cnn, gpt or lstm.", spec.kind));
  }
  check_size(spec, "outputs", spec.outputs, true);
  check_size(spec, "layers", spec.layers, cnn || text);
  check_size(spec, "heads", spec.heads, spec.kind == "gpt");
  check_size(spec, "width", spec.width, cnn || text);
  check_size(spec, "context", spec.context, text);
  for (const std::int64_t width : spec.hidden) check_size(spec, "hidden", width, cnn || spec.kind == "mlp");
  for (const std::int64_t extent : spec.input) check_size(spec, "an extent of the input", extent, true);

  if (spec.layers > kMaxLayers) {
    throw InvalidArgument(
        fmt::format("{}: layers is {}. Choose at most {}.", spec.kind, spec.layers, kMaxLayers));
  }
  if (!(spec.dropout >= 0 && spec.dropout < 1)) {
    throw InvalidArgument(
        fmt::format("{}: dropout is {}. Make it at least 0 and less than 1.", spec.kind, spec.dropout));
  }
  if (spec.kind == "linear" && (spec.dropout != 0 || !spec.hidden.empty())) {
    throw InvalidArgument(
        "linear: this model has no hidden layers and no dropout. Leave them out, or use mlp.");
  }
  if (spec.kind == "gpt" && spec.width % spec.heads != 0) {
    throw InvalidArgument(fmt::format(
        "gpt: a width of {} does not split into {} heads. Make the width a multiple of the heads.",
        spec.width, spec.heads));
  }
  if (!text && spec.input.empty()) {
    throw InvalidArgument(fmt::format(
        "{}: the input shape is empty. Give that of one example, such as [28, 28, 1].", spec.kind));
  }
}

double mlp_count(const Spec& spec, double features) {
  double count = 0;
  for (const std::int64_t width : spec.hidden) {
    count += dense_count(features, real(width));
    features = real(width);
  }
  return count + dense_count(features, real(spec.outputs));
}

double cnn_count(const Spec& spec) {
  if (spec.input.size() != 2 && spec.input.size() != 3) {
    throw InvalidArgument(fmt::format(
        "cnn: an example has shape {}, which is no image. Give [height, width, channels], or use mlp.",
        to_string(spec.input)));
  }
  std::int64_t rows = spec.input[0];
  std::int64_t columns = spec.input[1];
  double channels = spec.input.size() == 3 ? real(spec.input[2]) : 1;
  double count = 0;
  for (std::int64_t stage = 0; stage < spec.layers; ++stage) {
    if (rows < 2 || columns < 2) {
      throw InvalidArgument(fmt::format(
          "cnn: layers is {}, but an image of shape {} can be halved only {} times. Use fewer layers.",
          spec.layers, to_string(spec.input), stage));
    }
    const double outputs = stage == 0 ? real(spec.width) : 2 * channels;
    count += dense_count(9 * channels, outputs);
    channels = outputs;
    rows /= 2;
    columns /= 2;
  }
  return count + mlp_count(spec, real(rows) * real(columns) * channels);
}

double count_of(const Spec& spec) {
  const double width = real(spec.width);
  const double vocabulary = real(spec.outputs);
  if (spec.kind == "gpt") {
    const double norm = 2 * width;
    const double block = 2 * norm + dense_count(width, 3 * width) + dense_count(width, width) +
                         dense_count(width, 4 * width) + dense_count(4 * width, width);
    return (vocabulary + real(spec.context)) * width + real(spec.layers) * block + norm;
  }
  if (spec.kind == "lstm") {
    const double layer = dense_count(2 * width, 4 * width);
    return vocabulary * width + real(spec.layers) * layer + dense_count(width, vocabulary);
  }
  return spec.kind == "cnn" ? cnn_count(spec) : mlp_count(spec, real(element_count(spec.input)));
}

}  // namespace

std::int64_t parameter_count(const Spec& spec) {
  check_sizes(spec);
  const double count = count_of(spec);
  if (count > kMaxParameters) {
    throw InvalidArgument(
        fmt::format("{}: these sizes give {:.3g} parameters, which no memory holds. Choose smaller ones.",
                    spec.kind, count));
  }
  return static_cast<std::int64_t>(count);
}

void validate(const Spec& spec) { parameter_count(spec); }

}  // namespace shoal::models
