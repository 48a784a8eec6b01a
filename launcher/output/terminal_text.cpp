#include "launcher/output/terminal_text.hpp"

#include <algorithm>
#include <clocale>
#include <cwchar>

namespace idistrun::output {
namespace {

using TokenKind = Token::Kind;

constexpr char escape = '\x1b';
constexpr std::size_t sequence_limit = 4096;

Token read_character(std::string_view text) {
  // Whatever the user's own locale is. The rest of the launcher keeps the "C" locale.
  static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t earlier = uselocale(utf8);
  std::mbstate_t state{};
  wchar_t character = 0;
  const auto size = static_cast<std::ptrdiff_t>(std::mbrtowc(&character, text.data(), text.size(), &state));
  const int width = size > 0 ? wcwidth(character) : 1;
  uselocale(earlier);
  if (size == -2) return {};
  return {TokenKind::glyph, text.substr(0, std::max<std::ptrdiff_t>(size, 1)), width < 0 ? 1 : width};
}

// The layout is ECMA-48's.
Token read_escape(std::string_view text) {
  if (text.size() < 2) return {};
  const auto is_within = [&](std::size_t at, char low, char high) { return text[at] >= low && text[at] <= high; };
  const bool is_csi = text[1] == '[', is_string = std::string_view("]PX^_").find(text[1]) != std::string_view::npos;
  for (std::size_t at = is_csi || is_string ? 2 : 1; at < text.size(); ++at) {
    const bool ends = is_string ? text[at] == '\a' || (text[at] == '\\' && text[at - 1] == escape)
                                : is_within(at, is_csi ? '@' : '0', '~');
    if (ends) return {is_csi ? TokenKind::csi : TokenKind::other_escape, text.substr(0, at + 1)};
    // An escape in binary output must not swallow the lines behind it.
    if (at == sequence_limit || (is_string ? text[at] == '\n' : !is_within(at, ' ', '?')))
      return {TokenKind::glyph, text.substr(0, 1), 0};
  }
  return {};
}

}  // namespace

Token first_token(std::string_view text) {
  const auto first = static_cast<unsigned char>(text.front());
  if (first == escape) return read_escape(text);
  if (first > 0x7f) return read_character(text);
  const bool is_control = first < ' ' || first == 0x7f;
  return {is_control ? TokenKind::control : TokenKind::glyph, text.substr(0, 1), is_control ? 0 : 1};
}

int display_width(std::string_view text) {
  int width = 0;
  while (!text.empty()) {
    const Token token = first_token(text);
    width += token.width;
    text.remove_prefix(std::max<std::size_t>(token.bytes.size(), 1));
  }
  return width;
}

bool has_cursor_control(std::string_view text) {
  for (auto at = text.find(escape); at != std::string_view::npos; at = text.find(escape, at + 1)) {
    const Token token = first_token(text.substr(at));
    if (token.kind == TokenKind::csi && token.command() != 'm') return true;
  }
  return false;
}

}  // namespace idistrun::output
