#include "report/html.h"

#include <algorithm>
#include <array>
#include <iterator>

#include <fmt/core.h>
#include <utf8.h>

namespace shoal::detail {
namespace {

constexpr std::string_view kHead = R"(<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1c2430; --soft: #5d6878; --rule: #dfe3e9; }
@media (prefers-color-scheme: dark) {
  :root { --page: #14181e; --card: #1d232b; --ink: #e6eaf0; --soft: #9aa5b4; --rule: #343d49; }
}
body { margin: 0 auto; padding: 8px 20px 24px; max-width: 1400px; background: var(--page); color: var(--ink);
  font: 14px/1.4 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 12px 0; }
h2 { font-size: 14px; margin: 0 0 6px; }
p { color: var(--soft); margin: 6px 0; }
section { background: var(--card); border: 1px solid var(--rule); border-radius: 8px; padding: 12px 14px;
  margin-bottom: 12px; overflow-x: auto; }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: 0 12px; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; overflow-wrap: break-word; }
th, td { text-align: left; padding: 3px 12px 3px 0; border-bottom: 1px solid var(--rule); }
tr:last-child td { border: 0; }
th { color: var(--soft); font-weight: 500; }
.key { display: inline-block; margin-right: 12px; }
.key i { display: inline-block; width: 10px; height: 10px; border-radius: 5px; margin-right: 5px; }
.split { display: flex; min-width: 160px; height: 14px; }
svg { width: 100%; font-size: 11px; }
svg text { fill: var(--soft); }
svg line { stroke: var(--rule); }
svg polyline { fill: none; stroke-width: 1.6; stroke-linejoin: round; }
.matrix { width: auto; font-size: 11px; }
.matrix td, .matrix th { border: 0; padding: 3px 5px; text-align: right; }
.matrix tr:first-child th + th { writing-mode: vertical-rl; text-align: end; max-height: 120px; }
</style>
)";

}  // namespace

Html Html::text(std::string_view text) {
  // The space ends a character that is cut short, which the library would throw for.
  const std::string padded = std::string(text) + ' ';
  std::string valid;
  utf8::replace_invalid(padded.begin(), padded.end(), std::back_inserter(valid));
  valid.pop_back();
  Html html;
  for (const char letter : valid) {
    if (std::string_view("<>&\"'").find(letter) != std::string_view::npos) {
      html.markup += fmt::format("&#{};", static_cast<int>(letter));
    } else {
      html.markup += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
  }
  return html;
}

Html element(std::string_view tag, const Html& content, std::string_view attributes) {
  return {
      fmt::format("<{0}{1}{2}>{3}</{0}>", tag, attributes.empty() ? "" : " ", attributes, content.markup)};
}

Html table_of(const std::vector<std::vector<Html>>& rows) {
  if (rows.size() < 2) return {};
  std::vector<Html> lines(rows.size());
  for (std::size_t column = 0; column < rows.front().size(); ++column) {
    if (std::all_of(rows.begin() + 1, rows.end(), [&](const auto& row) { return row[column].empty(); }))
      continue;
    for (std::size_t row = 0; row < rows.size(); ++row)
      lines[row] += element(row == 0 ? "th" : "td", rows[row][column]);
  }
  Html table;
  for (const Html& line : lines) table += element("tr", line) + Html{"\n"};
  return element("table", table);
}

Html card(std::string_view title, const Html& content) {
  return content.empty() ? content : element("section", element("h2", title) + content) + Html{"\n"};
}

std::string_view colour_of(std::size_t index) {
  constexpr std::array kColours{"#2f74d0", "#e8821e", "#2a9d6f", "#d1434f", "#8a63d2",
                                "#22aac4", "#c05ba5", "#9a7b3a", "#7b8794", "#8fb021"};
  return kColours.at(index % kColours.size());
}

Html keyed(std::size_t index, std::string_view name) {
  return element(
      "span", element("i", "", fmt::format(R"(style="background:{}")", colour_of(index))) + Html::text(name),
      R"(class="key")");
}

Html document(std::string_view title, const Html& body) {
  return Html{"<!DOCTYPE html>\n"} +
         element("html",
                 element("head", Html{std::string(kHead)} + element("title", title)) +
                     element("body", element("h1", title) + body),
                 R"(lang="en")") +
         Html{"\n"};
}

}  // namespace shoal::detail
