#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::detail {

/// Markup. Text becomes markup only through `text`, which escapes it.
struct Html {
  static Html text(std::string_view text);

  Html& operator+=(const Html& more) {
    markup += more.markup;
    return *this;
  }
  friend Html operator+(Html first, const Html& second) { return first += second; }
  [[nodiscard]] bool empty() const { return markup.empty(); }

  std::string markup{};
};

/// `attributes` are markup, and so never from users.
Html element(std::string_view tag, const Html& content, std::string_view attributes = "");
inline Html element(std::string_view tag, std::string_view text, std::string_view attributes = "") {
  return element(tag, Html::text(text), attributes);
}

/// The first row is the header. Columns that are empty below it are left out.
Html table_of(const std::vector<std::vector<Html>>& rows);
/// Nothing if `content` is empty.
Html card(std::string_view title, const Html& content);

/// The colour of the run or the series at `index`.
std::string_view colour_of(std::size_t index);
/// A name behind a dot of that colour.
Html keyed(std::size_t index, std::string_view name);

Html document(std::string_view title, const Html& body);

}  // namespace shoal::detail
