#include "launcher/output/screen.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace idistrun::output {

WindowSize beside_tag(WindowSize size, int tag_width) {
  return {size.rows, std::max(size.columns - tag_width, size.columns / 2)};
}

void Screen::resize(WindowSize size) {
  size_ = {size.rows > 0 ? size.rows : 24, size.columns > 0 ? size.columns : Canvas::line_width_limit};
}

void Screen::write(Source source, std::string_view bytes, const std::string& tag, std::string& out) {
  if (!first_writer_) first_writer_ = source;
  is_shared_ |= first_writer_ != source;
  Stream& stream = streams_[source];
  const std::string text = std::exchange(stream.incomplete, {}).append(bytes);
  // In pieces, since a canvas takes many times the room of its text.
  constexpr std::size_t piece_size = std::size_t{16} << 10;
  for (std::string_view rest = text; !rest.empty();) {
    if (sole_ != source) {
      sole_ = tag.empty() && is_at_rest() && stream.canvas.is_at_rest() ? std::optional(source) : std::nullopt;
      sole_from_ = stream.canvas.cursor_line();
    }
    const Canvas::Change change =
        stream.canvas.write(rest.substr(0, piece_size), tag, beside_tag(size_, display_width(tag)));
    if (change.used == 0 && change.jump.empty()) {
      stream.incomplete = rest;
      break;
    }
    show(source, stream.canvas, change, rest.substr(0, change.used), out);
    stream.canvas.scroll(size_.rows);
    rest.remove_prefix(change.used + change.jump.size());
    if (change.jump.empty()) continue;
    out += change.jump;
    stream.canvas = {};
    lines_ = Lines(1);
    cursor_ = 0;
    sole_ = tag.empty() ? std::optional(source) : std::nullopt;
    sole_from_ = 0;
  }
  show_withheld(out);
}

bool Screen::redraw(Source source, std::string_view bytes, const std::string& tag, bool is_withheld, std::string& out) {
  constexpr std::size_t size_limit = std::size_t{128} << 10;
  const bool may_draw = is_drawing(source) || bytes.find('\r') != std::string_view::npos || has_cursor_control(bytes);
  if (!may_draw || bytes.size() > size_limit) return false;
  Stream& stream = streams_[source];
  const std::string text = stream.incomplete + std::string(bytes);
  Canvas canvas = stream.canvas;
  const Canvas::Change change = canvas.write(text, tag, beside_tag(size_, display_width(tag)));
  if (!change.jump.empty() || !canvas.is_drawing() || change.first_line < canvas.first_live()) return false;
  stream = {std::move(canvas), text.substr(change.used)};
  is_shared_ = true;
  out += change.unseen;
  is_withheld ? void(withheld_.insert(source)) : compose(source, stream.canvas, change.first_line, out);
  stream.canvas.scroll(size_.rows);
  return true;
}

void Screen::show_withheld(std::string& out) {
  if (withheld_.empty() || std::ranges::count(lines_, Line::Kind::open, &Line::kind) > 0) return;
  for (const Source source : std::exchange(withheld_, {})) {
    const Canvas& canvas = streams_.at(source).canvas;
    compose(source, canvas, canvas.first_live(), out);
  }
}

void Screen::note_echo(Source source, std::string_view bytes) {
  Canvas& canvas = streams_.at(source).canvas;
  follow(source, canvas, canvas.write(bytes, {}, size_).first_line);
}

void Screen::close(Source source, std::string& out) {
  auto entry = streams_.extract(source);
  if (!entry) return;
  Canvas& canvas = entry.mapped().canvas;
  const bool is_sole = sole_ == source, was_at_rest = withheld_.erase(source) == 0 && canvas.is_at_rest();
  const long first_line = canvas.finish();
  if (is_sole && !is_shared_) {
    // The screen stays as the program has left it, until something follows.
    out += entry.mapped().incomplete;
    for (Line& line : lines_)
      line.kind = line.number < canvas.end() && line.number >= 0 ? Line::Kind::finished : Line::Kind::filler;
  } else if (!was_at_rest) {
    compose(source, canvas, first_line, out);
  }
  if (is_sole) sole_.reset();
  show_withheld(out);
}

bool Screen::is_drawing(Source source) const {
  return streams_.contains(source) && streams_.at(source).canvas.is_drawing();
}

bool Screen::has_plain_open_line(Source source) const {
  return streams_.contains(source) && !is_drawing(source) && streams_.at(source).canvas.has_open_line();
}

void Screen::show(Source source, const Canvas& canvas, const Canvas::Change& change, std::string_view bytes,
                  std::string& out) {
  if (sole_ == source && change.first_line >= sole_from_) {
    out += bytes;
    return follow(source, canvas, change.first_line);
  }
  out += change.unseen;
  compose(source, canvas, change.first_line, out);
}

// Nor has it the blank lines which only stand where a stream's cursor is, or has been.
Screen::Lines Screen::lines_without(Source source, long first_line) const {
  Lines rest;
  std::ranges::copy_if(lines_, std::back_inserter(rest), [&](const Line& line) {
    return line.kind != Line::Kind::filler && (line.source != source || line.number < first_line);
  });
  return rest;
}

Screen::Line Screen::line_of(Source source, const Canvas& canvas, long number) {
  using enum Line::Kind;
  const bool is_unused = number >= canvas.cursor_line() && canvas.is_blank(number) &&
                         (canvas.is_drawing() || number > canvas.cursor_line() || !canvas.has_open_line());
  const bool is_open = number == canvas.cursor_line() && !canvas.is_drawing() && canvas.has_open_line();
  Line line{is_unused                      ? filler
            : number < canvas.first_live() ? finished
            : is_open                      ? open
                                           : drawn,
            source, number, canvas.render(number)};
  if (number != canvas.cursor_line()) line.content.cursor = line.content.width;
  return line;
}

// The terminal has had the stream's own bytes.
void Screen::follow(Source source, const Canvas& canvas, long first_line) {
  const long first_visible = std::min(canvas.end() - size_.rows, canvas.cursor_line());
  lines_ = first_visible > first_line ? Lines() : lines_without(source, first_line);
  for (long number = std::max(first_line, first_visible); number < canvas.end(); ++number) {
    if (number == canvas.cursor_line()) cursor_ = lines_.size();
    lines_.push_back(line_of(source, canvas, number));
  }
  forget_scrolled();
}

void Screen::compose(Source source, const Canvas& canvas, long first_line, std::string& out) {
  using enum Line::Kind;
  sole_.reset();
  Lines next = lines_without(source, first_line);
  for (long number = first_line; number < canvas.end(); ++number) {
    if (Line line = line_of(source, canvas, number); line.kind != filler) next.push_back(std::move(line));
  }
  std::ranges::stable_sort(
      next, {}, [](const Line& line) { return std::pair(line.kind, line.kind == finished ? 0 : line.source); });
  // A bar above the window could not be redrawn, so those for which there is no room wait until they are finished.
  int room = size_.rows - 1;
  std::erase_if(next, [&](const Line& line) {
    if (line.kind == drawn) room -= rows_up_to(line.content.width);
    return line.kind == drawn && room < 0;
  });
  if (next.empty() || next.back().kind == finished) next.emplace_back();
  draw(std::move(next), out);
}

void Screen::draw(Lines next, std::string& out) {
  const auto has_same_text = [](const Line& old, const Line& line) { return old.content.text == line.content.text; };
  const Canvas::Rendered& at_cursor = lines_[cursor_].content;
  // Text that only grows is not drawn again. The terminal may have echoed an answer behind it.
  const bool grows = cursor_ + 1 == lines_.size() && cursor_ < next.size() && at_cursor.cursor == at_cursor.width &&
                     next.back().kind != Line::Kind::drawn && next[cursor_].content.text.starts_with(at_cursor.text) &&
                     std::equal(lines_.begin(), lines_.end() - 1, next.begin(), has_same_text);
  std::size_t first = cursor_;
  if (grows) {
    out += std::string_view(next[first].content.text).substr(at_cursor.text.size());
  } else {
    // All bars each time, so that the Screen of a remote launcher can tell which lines are bars.
    const auto is_unchanged = [&](const Line& old, const Line& line) {
      return has_same_text(old, line) && line.kind != Line::Kind::drawn;
    };
    const std::size_t unchanged = std::ranges::mismatch(lines_, next, is_unchanged).in1 - lines_.begin();
    first = std::min({cursor_, unchanged, next.size() - 1});
    int rows = rows_up_to(at_cursor.cursor + (at_cursor.cursor < at_cursor.width ? 1 : 0)) - 1;
    for (std::size_t index = first; index < cursor_; ++index) rows += rows_up_to(lines_[index].content.width);
    out += rows > 0 ? fmt::format("\r\x1b[{}A\x1b[J", rows) : "\r\x1b[J";
    out += next[first].content.text;
  }
  for (std::size_t index = first + 1; index < next.size(); ++index) out.append("\n").append(next[index].content.text);

  // An editor of a command line moves within it.
  Canvas::Rendered& last = next.back().content;
  const int last_row_start = (rows_up_to(last.width) - 1) * size_.columns;
  if (last.cursor < last_row_start || last.cursor > last.width) last.cursor = last.width;
  if (last.cursor < last.width) {
    out += last.cursor > last_row_start ? fmt::format("\r\x1b[{}C", last.cursor - last_row_start) : "\r";
  }
  lines_ = std::move(next);
  cursor_ = lines_.size() - 1;
  forget_scrolled();
}

void Screen::forget_scrolled() {
  int rows = 0;
  for (const Line& line : lines_) rows += rows_up_to(line.content.width);
  for (; rows > size_.rows && cursor_ > 0; --cursor_) {
    rows -= rows_up_to(lines_.front().content.width);
    lines_.pop_front();
  }
}

bool Screen::is_at_rest() const {
  const auto is_finished = [](const Line& line) { return line.kind == Line::Kind::finished; };
  const Line& last = lines_.back();
  return cursor_ + 1 == lines_.size() && last.kind == Line::Kind::filler && last.content.text.empty() &&
         last.content.cursor == 0 && std::all_of(lines_.begin(), lines_.end() - 1, is_finished);
}

int Screen::rows_up_to(int width) const { return 1 + (std::max(width, 1) - 1) / size_.columns; }

}  // namespace idistrun::output
