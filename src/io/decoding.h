#pragma once

#include <string>

#include "io/stream.h"

namespace shoal::detail {

/// The text of `input` as valid UTF-8, with "\n" for every kind of line end. A byte-order mark tells the
/// encoding, and is dropped. Without one it is `encoding`, which is a name of iconv's, or else UTF-8.
InputStream decode_text(InputStream input, std::string encoding = {});

}  // namespace shoal::detail
