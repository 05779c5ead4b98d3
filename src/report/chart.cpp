#include "report/chart.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <fmt/core.h>

namespace shoal::detail {
namespace {

using Points = std::vector<std::pair<double, double>>;

// The picture, and the plot within it.
constexpr double kWidth = 420, kHeight = 220;
constexpr double kLeft = 56, kRight = 406, kTop = 8, kBottom = 184;

constexpr std::size_t kMostPoints = 160;
/// Up to this many points of a line each get a dot.
constexpr std::size_t kFewPoints = 16;
constexpr double kWideRange = 50;
/// Ranges of larger values could overflow.
constexpr double kLargestValue = 1e150;

Points averaged(const Points& points) {
  const std::size_t count = std::min(points.size(), kMostPoints);
  Points means(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t begin = points.size() * i / count;
    const std::size_t end = points.size() * (i + 1) / count;
    for (std::size_t j = begin; j < end; ++j) {
      means[i].first += points[j].first / static_cast<double>(end - begin);
      means[i].second += points[j].second / static_cast<double>(end - begin);
    }
  }
  return means;
}

/// Takes in values, and then places them between round ends.
class Axis {
 public:
  Axis(double from, double to) : from_(from), to_(to) {}

  void cover(double value) {
    low_ = std::min(low_, value);
    high_ = std::max(high_, value);
    is_whole_ = is_whole_ && value == std::floor(value);
  }

  void settle(bool may_be_logarithmic) {
    is_logarithmic_ = may_be_logarithmic && low_ > 0 && high_ > kWideRange * low_;
    low_ = measure(low_);
    high_ = measure(high_);
    const double span =
        high_ - low_ > 1e-6 * std::abs(high_) + 1e-30 ? high_ - low_ : std::max(std::abs(high_) / 10, 1e-3);
    const double power = std::pow(10, std::floor(std::log10(span / 5)));
    step_ = power * (span / power > 30 ? 10 : span / power > 12 ? 5 : span / power > 6 ? 2 : 1);
    if (is_whole_ || is_logarithmic_) step_ = std::max(step_, 1.0);
    low_ = std::floor(low_ / step_) * step_;
    high_ = std::max(std::ceil(high_ / step_) * step_, low_ + step_);
  }

  [[nodiscard]] bool is_logarithmic() const { return is_logarithmic_; }
  [[nodiscard]] double place(double value) const {
    return from_ + (to_ - from_) * (measure(value) - low_) / (high_ - low_);
  }

  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> values;
    for (std::int64_t i = std::llround(low_ / step_); i <= std::llround(high_ / step_); ++i) {
      const double value = static_cast<double>(i) * step_;
      values.push_back(is_logarithmic_ ? std::pow(10, value) : value);
    }
    return values;
  }

 private:
  [[nodiscard]] double measure(double value) const { return is_logarithmic_ ? std::log10(value) : value; }

  double from_, to_;
  double low_ = std::numeric_limits<double>::max(), high_ = std::numeric_limits<double>::lowest(), step_ = 1;
  bool is_whole_ = true, is_logarithmic_ = false;
};

Html line(double x1, double y1, double x2, double y2, std::string_view style = "") {
  return element("line", "",
                 fmt::format(R"(x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" {})", x1, y1, x2, y2, style));
}

Html label(double x, double y, const char* anchor, std::string_view text) {
  return element("text", text, fmt::format(R"(x="{:.1f}" y="{:.1f}" text-anchor="{}")", x, y, anchor));
}

Html frame(const Chart& chart, const Axis& x, const Axis& y) {
  Html svg;
  for (const double tick : x.ticks())
    svg += line(x.place(tick), kTop, x.place(tick), kBottom) +
           label(x.place(tick), kBottom + 14, "middle", short_number(tick));
  for (const double tick : y.ticks())
    svg += line(kLeft, y.place(tick), kRight, y.place(tick)) +
           label(kLeft - 5, y.place(tick) + 4, "end", short_number(tick));
  svg += label((kLeft + kRight) / 2, kHeight - 5, "middle", chart.x_name);
  svg += element(
      "g",
      label(-(kTop + kBottom) / 2, 11, "middle", chart.y_name + (y.is_logarithmic() ? " (log scale)" : "")),
      R"svg(transform="rotate(-90)")svg");
  if (chart.marks == Chart::Marks::fit)
    svg += line(kLeft, kBottom, kRight, kTop, R"svg(style="stroke:var(--soft)")svg");
  return svg;
}

Html marks_of(const Series& series, Chart::Marks marks, const Axis& x, const Axis& y) {
  const std::string_view colour = colour_of(series.colour);
  Html svg = element("title", series.name);
  std::string path;
  for (const auto& [across, up] : series.points) {
    if (marks == Chart::Marks::bars) {
      svg += element(
          "rect", "",
          fmt::format(R"(x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}")", x.place(across - 0.4),
                      y.place(up), x.place(0.8) - x.place(0), y.place(0) - y.place(up)));
    } else if (marks == Chart::Marks::fit || series.points.size() <= kFewPoints) {
      svg += element("circle", "",
                     fmt::format(R"(cx="{:.1f}" cy="{:.1f}" r="2.4")", x.place(across), y.place(up)));
    }
    path += fmt::format("{:.1f},{:.1f} ", x.place(across), y.place(up));
  }
  if (marks == Chart::Marks::lines)
    svg += element("polyline", "", fmt::format(R"(points="{}" stroke="{}")", path, colour));
  return element(
      "g", svg, fmt::format(R"(fill="{}" fill-opacity="{}")", colour, marks == Chart::Marks::fit ? 0.45 : 1));
}

}  // namespace

std::string short_number(double value) {
  const double size = std::abs(value);
  if (size >= 1e6 && size < 1e10) return fmt::format("{:.4g}M", value / 1e6);
  return size >= 1e4 && size < 1e6 ? fmt::format("{:.4g}k", value / 1e3) : fmt::format("{:.4g}", value);
}

Html draw(Chart chart) {
  const bool is_lines = chart.marks == Chart::Marks::lines;
  Axis x(kLeft, kRight);
  Axis y(kBottom, kTop);
  for (Series& series : chart.series) {
    std::erase_if(series.points, [](const auto& point) {
      return !(std::abs(point.first) + std::abs(point.second) < kLargestValue);
    });
    if (is_lines) series.points = averaged(series.points);
    for (const auto& [across, up] : series.points) {
      x.cover(across);
      y.cover(up);
      if (chart.marks == Chart::Marks::bars) x.cover(across + 1);
      if (chart.marks != Chart::Marks::fit) continue;
      x.cover(up);
      y.cover(across);
    }
  }
  std::erase_if(chart.series, [](const Series& series) { return series.points.empty(); });
  if (chart.series.empty()) return {};
  if (chart.marks != Chart::Marks::fit) x.cover(is_lines ? 0 : -1);
  if (chart.starts_at_zero) y.cover(0);
  x.settle(/*may_be_logarithmic=*/false);
  y.settle(is_lines);
  Html svg = element("title", chart.y_name + " by " + chart.x_name) + frame(chart, x, y);
  for (const Series& series : chart.series) svg += marks_of(series, chart.marks, x, y);
  return element("svg", svg, fmt::format(R"(viewBox="0 0 {} {}" role="img")", kWidth, kHeight));
}

}  // namespace shoal::detail
