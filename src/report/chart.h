#pragma once

// Charts as inline SVG.

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "report/html.h"

namespace shoal::detail {

struct Series {
  /// For `colour_of`.
  std::size_t colour = 0;
  std::string name;
  /// Those that are not finite are passed over.
  std::vector<std::pair<double, double>> points{};
};

struct Chart {
  /// A long line is drawn through the means of its neighbouring points. "fit" is dots, with the diagonal.
  enum class Marks : std::uint8_t { lines, fit, bars };

  std::string x_name, y_name;
  std::vector<Series> series{};
  Marks marks = Marks::lines;
  bool starts_at_zero = false;
};

/// Nothing if it has no points. Values that span a wide range get a logarithmic axis.
Html draw(Chart chart);

/// "0.25", "1.5k", "20M".
std::string short_number(double value);

}  // namespace shoal::detail
