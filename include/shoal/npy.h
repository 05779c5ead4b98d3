#pragma once

// NumPy's files.

#include <cstdint>
#include <filesystem>

#include "shoal/images.h"

namespace shoal::data {

/// A .npy file of numbers or booleans, in either byte order and either memory order. Integers that Shoal
/// lacks widen: i8, i16 and u16 to i32, and u64 to i64.
Array load_npy(const std::filesystem::path& file);
/// The arrays of `numpy.savez` or `numpy.savez_compressed`, by name.
NamedArrays load_npz(const std::filesystem::path& file);

/// Examples and their classes from an .npz of x_train, y_train and perhaps x_test and y_test, or of x and y.
/// Without test arrays, `holdout` chooses the examples that validate. `classes` is as for `read_idx_folder`.
SplitImages read_npz_split(const std::filesystem::path& file, const Holdout& holdout = {},
                           std::int64_t classes = 0);

/// Examples without labels: a .npy file, or the x_test or x of an .npz.
Images read_numpy_inputs(const std::filesystem::path& file);

}  // namespace shoal::data
