// Shows several streams on one terminal, as if each had the terminal to itself. Finished lines scroll, and what the
// streams still redraw stays below them, each stream's lines together.
//
// A stream that has the end of the screen to itself passes unchanged. Otherwise its Canvas is drawn.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "launcher/output/canvas.hpp"

namespace idistrun::output {

// For a stream whose lines follow a tag of this width.
WindowSize beside_tag(WindowSize size, int tag_width);

// Every function that changes something appends what the terminal is to get to `out`.
class Screen {
 public:
  using Source = std::size_t;

  // Zeros stand for a terminal that does not tell.
  void resize(WindowSize size);
  void write(Source source, std::string_view bytes, const std::string& tag, std::string& out);
  // Like write(), but takes the bytes only if they redraw bars and finish no line. Returns whether it has.
  // Bars that are `withheld` are shown once no line is open.
  bool redraw(Source source, std::string_view bytes, const std::string& tag, bool is_withheld, std::string& out);
  // The terminal has shown these bytes by itself, behind the source's open line.
  void note_echo(Source source, std::string_view bytes);
  void close(Source source, std::string& out);

  bool is_drawing(Source source) const;
  // Such as a prompt.
  bool has_plain_open_line(Source source) const;

 private:
  struct Stream {
    Canvas canvas;
    std::string incomplete;
  };

  struct Line {
    enum class Kind { finished, drawn, open, filler };  // in their order on the screen

    Kind kind = Kind::filler;
    Source source = 0;
    long number = -1;  // on its canvas
    Canvas::Rendered content;
  };

  using Lines = std::deque<Line>;

  void show(Source source, const Canvas& canvas, const Canvas::Change& change, std::string_view bytes,
            std::string& out);
  Lines lines_without(Source source, long first_line) const;
  static Line line_of(Source source, const Canvas& canvas, long number);
  void follow(Source source, const Canvas& canvas, long first_line);
  void compose(Source source, const Canvas& canvas, long first_line, std::string& out);
  void show_withheld(std::string& out);
  void draw(Lines next, std::string& out);
  void forget_scrolled();
  bool is_at_rest() const;
  int rows_up_to(int width) const;

  WindowSize size_{24, Canvas::line_width_limit};
  std::map<Source, Stream> streams_;
  std::set<Source> withheld_;  // whose live lines are newer than those on the screen
  Lines lines_{1};             // the end of the screen, as far as the cursor can go back up
  std::size_t cursor_ = 0;     // its line
  std::optional<Source> sole_;
  long sole_from_ = 0;  // its first line since then
  std::optional<Source> first_writer_;
  bool is_shared_ = false;
};

}  // namespace idistrun::output
