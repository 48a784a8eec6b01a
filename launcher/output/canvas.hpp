// What one stream would show on a terminal of its own. It follows the cursor's relative movements, with which progress
// bars redraw themselves. A line that wraps stays one line here. Lines are numbered from the stream's first.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/output/terminal_text.hpp"

namespace idistrun::output {

class Canvas {
 public:
  // A longer line is broken.
  static constexpr int line_width_limit = 1 << 15;

  struct Change {
    long first_line = 0;  // that may differ now
    std::size_t used = 0;
    std::string unseen;  // such as a bell or a window's title
    std::string_view
        jump;  // follows the bytes that were used, and takes the cursor to a place that only the terminal knows
  };

  struct Rendered {
    std::string text;  // with the tag, and with colours that end where it does
    int width = 0;
    int cursor = 0;  // in columns from its start, if this is the cursor's line
  };

  // Stops before an incomplete character or sequence, and before a jump.
  Change write(std::string_view bytes, const std::string& tag, WindowSize size);
  // Makes every line final, and drops those that the next output would have overwritten. Returns the first such line.
  long finish();
  // Forgets the lines that would have scrolled out of the last write's window. They are finished.
  void scroll(int rows);

  long cursor_line() const { return line_; }
  long end() const { return first_ + std::ssize(lines_); }
  // The stream is likely to change its lines from this one on.
  long first_live() const { return first_live_; }
  // Whether those are a progress bar or the like, and not just a line that is unfinished.
  bool is_drawing() const { return is_drawing_; }
  bool is_blank(long line) const;
  // As after a last newline.
  bool is_at_rest() const;
  bool has_open_line() const { return offset_ > 0; }
  Rendered render(long line) const;

 private:
  using Style = std::shared_ptr<const std::string>;  // the sequences since the last reset; null for none

  struct Cell {
    std::string glyph = " ";  // empty in the second column of a wide one
    Style style;
  };

  struct Line {
    std::vector<Cell> cells;
    std::string tag;
  };

  struct Writing {
    const std::string& tag;
    Change change;
    bool has_grown = false;
    bool has_gone_up = false;
    bool has_drawn = false;
  };

  Line& current() { return lines_[line_ - first_]; }
  const Line& at(long line) const { return lines_[line - first_]; }
  int rows_of(const Line& line) const;
  long first_in_window(int rows) const;
  int row_start() const;
  void move_to(int offset);

  void put(const Token& glyph, Writing& writing);
  void control(char character, Writing& writing);
  // Returns false for a jump.
  bool obey(const Token& sequence, Writing& writing);
  void set_style(const Token& sequence);
  void line_feed(Writing& writing);
  void go_up(int rows, Writing& writing);
  bool go_down();
  void erase(int from, int to);

  std::deque<Line> lines_{1};
  long first_ = 0;
  long line_ = 0;
  long first_live_ = 0;
  int columns_ = 1;
  int offset_ = 0;
  bool wraps_next_ = false;  // the last glyph has filled a row, on which the cursor still is
  bool follows_newline_ = true;
  bool is_drawing_ = false;
  bool hides_cursor_ = false;
  Style style_;
};

}  // namespace idistrun::output
