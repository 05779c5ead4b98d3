#pragma once

#include <cstddef>
#include <cstdint>

#include "base/function_ref.h"
#include "ops/trace.h"

namespace shoal::detail {

struct Steps {
  std::int64_t length = 0;
  bool reverse = false;
};

/// Traces a step that takes the carry, then values of the types `rows`, and whose first results are the next
/// carry. It converts the weak leaves of `carry` to the dtypes that the step gives them.
Closure trace_loop_body(std::string_view caller, Arrays& carry, const Types& rows,
                        FunctionRef<Arrays(const Arrays&)> body);

/// `body` maps the carry, then one row of each of `xs`, to the carry, then the outputs. Gives the last carry,
/// then the stacked outputs.
Arrays scan_arrays(const Steps& steps, Arrays carry, const Arrays& xs,
                   FunctionRef<Arrays(const Arrays&)> body);

/// The attributes of the scan op. Its inputs, and its body's, are the carry, the xs and the captures.
struct ScanForm {
  explicit ScanForm(const Attributes& attributes);
  [[nodiscard]] Types output_types() const;

  Steps steps;
  std::size_t carried;
  std::size_t scanned;
  GraphPtr body;
};

Linearization linearize_scan(const Attributes& attributes, const Arrays& inputs, const Activity& activity);
KernelPtr bind_scan(const KernelSpec& spec, const Backend& backend);

}  // namespace shoal::detail
