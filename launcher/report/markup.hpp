// HTML that is safe by construction: only a pattern in the source is markup, and every string put into one is escaped.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace idistrun::report {

struct Markup {
  std::string html;

  void operator+=(const Markup& more) { html += more.html; }
};

// Good for an element's text and for an attribute in double quotes. Control characters show as \xNN or \uNNNN.
std::string as_piece(std::string_view text);
inline std::string_view as_piece(const Markup& markup) { return markup.html; }
template <typename Number>
  requires std::is_arithmetic_v<Number>
Number as_piece(Number number) {
  return number;
}

template <typename... Values>
Markup markup(fmt::format_string<decltype(as_piece(std::declval<const Values&>()))...> pattern,
              const Values&... values) {
  return {fmt::format(pattern, as_piece(values)...)};
}

}  // namespace idistrun::report
