#include "launcher/report/markup.hpp"

namespace idistrun::report {
namespace {

// U+202A to U+202E and U+2066 to U+2069 make a browser show the text after them in another order. 0 for any other.
unsigned reordering_mark(std::string_view text) {
  if (text.size() < 3 || text[0] != '\xe2' || (text[1] != '\x80' && text[1] != '\x81')) return 0;
  const auto last = static_cast<unsigned char>(text[2]);
  const unsigned code = (text[1] == '\x80' ? 0x2000U : 0x2040U) + (last & 0x3fU);
  const bool reorders = (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return reorders && (last & 0xc0) == 0x80 ? code : 0;
}

}  // namespace

std::string as_piece(std::string_view text) {
  std::string escaped;
  for (; !text.empty(); text.remove_prefix(1)) {
    const char c = text.front();
    const auto code = static_cast<unsigned char>(c);
    if (c == '<' || c == '>' || c == '&' || c == '"') {
      escaped += c == '<' ? "&lt;" : c == '>' ? "&gt;" : c == '&' ? "&amp;" : "&quot;";
    } else if ((code < ' ' && c != '\n' && c != '\t') || code == 0x7f) {
      escaped += fmt::format("\\x{:02x}", code);
    } else if (const unsigned mark = reordering_mark(text)) {
      escaped += fmt::format("\\u{:04x}", mark);
      text.remove_prefix(2);
    } else {
      escaped += c;
    }
  }
  return escaped;
}

}  // namespace idistrun::report
