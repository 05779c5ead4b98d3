#pragma once

// Between a Network's leaves and the tensors in the files of Hugging Face's libraries.

#include <filesystem>
#include <string>

#include "shoal/model_family.h"

namespace shoal::detail {

inline constexpr const char* kModelConfigFile = "config.json";
inline constexpr const char* kModelWeightsFile = "model.safetensors";

/// The name that a file written by a model with an output layer gives the leaf at `path`.
std::string foreign_name(const models::TensorNames& names, std::string path);
/// The leaf at `path`, with its axes as such a file has them. It is deferred.
Array foreign_layout(const models::TensorNames& names, const std::string& path, const Array& leaf);

/// From model.safetensors, or from the files that its index names. See `load_pretrained`.
models::Network read_foreign_network(const std::filesystem::path& folder, const models::Spec& spec,
                                     bool keeps_16_bits);

}  // namespace shoal::detail
