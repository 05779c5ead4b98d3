#pragma once

// Named arrays in safetensors files.

#include <filesystem>
#include <map>
#include <string>

#include "shoal/tree.h"

namespace shoal {

using Metadata = std::map<std::string, std::string>;

struct Weights {
  NamedArrays arrays{};
  /// UTF-8 text. Keys that begin with "shoal." are reserved.
  Metadata metadata{};
};

/// Replaces `file` in one step once the new content is on disk, so a crash leaves the old file or the new
/// one. Equal weights give an identical file.
void save_weights(const std::filesystem::path& file, const Weights& weights);

/// Reads a file from Shoal or from another program. Throws DataLoss if it is truncated, malformed or does
/// not match its checksum.
Weights load_weights(const std::filesystem::path& file);

/// The same, with deferred arrays that read from the file. It stays open for as long as they live, so it may
/// be replaced or removed meanwhile.
Weights open_weights(const std::filesystem::path& file);

/// A CRC-32 of the names, types and elements, as hexadecimal digits. Deferred arrays stay so.
std::string checksum_of(const NamedArrays& arrays);

}  // namespace shoal
