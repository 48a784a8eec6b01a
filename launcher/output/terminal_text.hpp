// Splits what a program writes to a terminal into characters, control characters and escape sequences.
#pragma once

#include <string_view>

namespace idistrun::output {

// In characters.
struct WindowSize {
  int rows = 0;
  int columns = 0;

  bool operator==(const WindowSize&) const = default;
};

struct Token {
  enum class Kind { incomplete, glyph, control, csi, other_escape };

  Kind kind = Kind::incomplete;
  std::string_view bytes;
  int width = 0;  // of a glyph, in columns

  // Of a control sequence such as ESC [ 2 A: its "2", and its 'A'.
  std::string_view parameters() const { return bytes.substr(2, bytes.size() - 3); }
  char command() const { return bytes.back(); }
};

// The first of `text`, which must not be empty. What is malformed counts as one glyph for each byte.
Token first_token(std::string_view text);

int display_width(std::string_view text);
// Whether it holds a control sequence that does more than choose colours.
bool has_cursor_control(std::string_view text);

}  // namespace idistrun::output
