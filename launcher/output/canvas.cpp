#include "launcher/output/canvas.hpp"

#include <algorithm>
#include <charconv>
#include <utility>

namespace idistrun::output {
namespace {

constexpr std::string_view style_reset = "\x1b[0m";
constexpr std::size_t style_limit = 256, glyph_limit = 64;
constexpr int tab_width = 8;
constexpr long most_new_bars = 4;  // of one redraw. If it grows by more, it has printed lines above its bars

int first_number(std::string_view parameters) {
  int number = 0;
  std::from_chars(parameters.data(), parameters.data() + parameters.size(), number);
  return std::clamp(number, 0, Canvas::line_width_limit);
}

}  // namespace

Canvas::Change Canvas::write(std::string_view bytes, const std::string& tag, WindowSize size) {
  columns_ = std::clamp(size.columns, 2, line_width_limit);
  Writing writing{tag, {.first_line = first_live_}};
  Change& change = writing.change;
  const long earlier_end = end();
  while (change.used < bytes.size()) {
    const Token token = first_token(bytes.substr(change.used));
    if (token.kind == Token::Kind::incomplete) break;
    if (token.kind == Token::Kind::glyph) {
      put(token, writing);
    } else if (token.kind == Token::Kind::control) {
      if (!bytes.substr(change.used).starts_with("\r\n")) control(token.bytes[0], writing);
    } else if (!obey(token, writing)) {
      change.jump = token.bytes;
      break;
    }
    change.used += token.bytes.size();
  }
  is_drawing_ |= writing.has_drawn;
  if (writing.has_grown) {
    if (!writing.has_gone_up || !has_open_line()) first_live_ = line_;
    if (const long growth = end() - earlier_end; growth > most_new_bars)
      first_live_ = std::min(first_live_ + growth, line_);
    is_drawing_ = hides_cursor_ || (writing.has_drawn && !follows_newline_);
  }
  // No cursor can reach these again, and scroll() is about to forget them.
  first_live_ = std::max(first_live_, first_in_window(size.rows));
  return std::move(change);
}

long Canvas::finish() {
  if (follows_newline_ && offset_ == 0) lines_.resize(line_ - first_);
  while (end() > line_ && is_blank(end() - 1)) lines_.pop_back();
  return std::exchange(first_live_, line_ = end());
}

void Canvas::scroll(int rows) {
  const long kept = first_in_window(rows);
  lines_.erase(lines_.begin(), lines_.begin() + (kept - first_));
  first_ = kept;
}

long Canvas::first_in_window(int rows) const {
  long line = end();
  while (line > first_ && (line > line_ || rows > 0)) rows -= rows_of(at(--line));
  return line;
}

bool Canvas::is_blank(long line) const {
  return std::ranges::all_of(at(line).cells, [](const Cell& cell) { return cell.glyph == " " && !cell.style; });
}

bool Canvas::is_at_rest() const {
  for (long line = line_; line < end(); ++line) {
    if (!is_blank(line)) return false;
  }
  return offset_ == 0 && first_live_ == line_ && !style_;
}

Canvas::Rendered Canvas::render(long line) const {
  const Line& content = at(line);
  const int tag_width = display_width(content.tag);
  Rendered rendered{content.tag, tag_width + static_cast<int>(content.cells.size()), tag_width + offset_};
  const std::string* style = nullptr;
  for (const Cell& cell : content.cells) {
    if (cell.style.get() != style) {
      if (style) rendered.text += style_reset;
      style = cell.style.get();
      if (style) rendered.text += *style;
    }
    rendered.text += cell.glyph;
  }
  if (style) rendered.text += style_reset;
  return rendered;
}

int Canvas::rows_of(const Line& line) const {
  return 1 + (std::max(static_cast<int>(line.cells.size()), 1) - 1) / columns_;
}

int Canvas::row_start() const { return (offset_ - (wraps_next_ ? 1 : 0)) / columns_ * columns_; }

void Canvas::move_to(int offset) {
  offset_ = std::clamp(offset, row_start(), row_start() + columns_ - 1);
  wraps_next_ = follows_newline_ = false;
}

void Canvas::put(const Token& glyph, Writing& writing) {
  if (offset_ >= line_width_limit) line_feed(writing);
  // What is left there is a bar that has ended, and was drawn anew further up.
  if (std::exchange(follows_newline_, false)) erase(offset_, line_width_limit * 2);
  std::vector<Cell>& cells = current().cells;
  if (offset_ == 0 || cells.empty()) current().tag = writing.tag;
  if (glyph.width == 0) {
    if (offset_ == 0 || offset_ > std::ssize(cells)) return;
    std::string& base = cells[offset_ - 1].glyph;
    if (base.size() < glyph_limit) base += glyph.bytes;
    return;
  }
  const int padding = offset_ % columns_ + glyph.width > columns_ ? 1 : 0;
  const int after = offset_ + padding + glyph.width;
  if (std::ssize(cells) < after) cells.resize(after);
  // Half of a wide glyph cannot stay.
  if (offset_ > 0 && cells[offset_].glyph.empty()) cells[offset_ - 1] = {};
  if (after < std::ssize(cells) && cells[after].glyph.empty()) cells[after] = {};
  std::fill(cells.begin() + offset_, cells.begin() + after, Cell{"", style_});
  cells[offset_ + padding].glyph = glyph.bytes;
  offset_ = after;
  wraps_next_ = offset_ % columns_ == 0;
}

void Canvas::control(char character, Writing& writing) {
  if (character == '\n') {
    line_feed(writing);
  } else if (character == '\r') {
    move_to(0);
    writing.has_drawn = true;
  } else if (character == '\b') {
    move_to(offset_ - 1);
  } else if (character == '\t') {
    if (follows_newline_) erase(offset_, line_width_limit * 2);
    move_to(offset_ + tab_width - (offset_ - row_start()) % tab_width);
  } else if (character == '\a') {
    writing.change.unseen += character;
  }
}

bool Canvas::obey(const Token& sequence, Writing& writing) {
  if (sequence.kind == Token::Kind::other_escape) {
    const bool jumps =
        sequence.bytes.size() == 2 && std::string_view("78DEMc").find(sequence.command()) != std::string_view::npos;
    if (!jumps) writing.change.unseen += sequence.bytes;
    return !jumps;
  }
  const std::string_view parameters = sequence.parameters();
  const char command = sequence.command();
  if (parameters == "?1049" || parameters == "?1047" || parameters == "?47") return false;  // the other screen
  const bool is_private = parameters.find_first_not_of("0123456789;:") != std::string_view::npos;
  const int number = first_number(parameters), count = std::max(number, 1);
  std::vector<Cell>& cells = current().cells;
  switch (is_private ? '\0' : command) {
    case 'm':
      set_style(sequence);
      break;
    case 'A':
    case 'F':
      go_up(count, writing);
      if (command == 'F') move_to(0);
      break;
    case 'B':
    case 'E':
      move_to(command == 'E' ? 0 : offset_);
      for (int step = 0; step < count && go_down(); ++step) continue;
      break;
    case 'C':
      move_to(offset_ + count);
      break;
    case 'D':
      move_to(offset_ - count);
      break;
    case 'G':
      move_to(row_start() + count - 1);
      writing.has_drawn = true;
      break;
    case 'K':
      erase(number == 0 ? offset_ : row_start(), number == 1 ? offset_ + 1 : row_start() + columns_);
      break;
    case 'X':
      erase(offset_, offset_ + count);
      break;
    case 'P':
      if (offset_ < std::ssize(cells))
        cells.erase(cells.begin() + offset_, cells.begin() + std::min<long>(offset_ + count, std::ssize(cells)));
      break;
    case '@':
      if (offset_ < std::ssize(cells)) {
        const auto size = std::max<long>(std::ssize(cells), row_start() + columns_);
        cells.insert(cells.begin() + offset_, count, {});
        cells.resize(std::min<long>(size, std::ssize(cells)));
      }
      break;
    case 'J':
      if (number != 0) return false;
      erase(offset_, line_width_limit * 2);
      lines_.resize(line_ - first_ + 1);
      break;
    default:
      if (!is_private && std::string_view("HLMSTdfrsu").find(command) != std::string_view::npos) return false;
      writing.change.unseen += sequence.bytes;
      if (parameters != "?25") break;
      hides_cursor_ = command == 'l';
      writing.has_drawn |= hides_cursor_;
      if (!hides_cursor_ && follows_newline_) is_drawing_ = false;
  }
  return true;
}

void Canvas::set_style(const Token& sequence) {
  const std::string_view parameters = sequence.parameters();
  const bool is_reset = parameters.find_first_not_of('0') == std::string_view::npos;
  if (is_reset) return style_.reset();
  std::string style = style_ && !parameters.starts_with("0;") ? *style_ : "";
  style += sequence.bytes;
  if (style.size() > style_limit) style.erase(0, style.find('\x1b', style.size() - style_limit));
  style_ = std::make_shared<const std::string>(std::move(style));
}

void Canvas::line_feed(Writing& writing) {
  if (current().cells.empty()) current().tag = writing.tag;
  move_to(0);
  if (!go_down()) {
    lines_.emplace_back();
    ++line_;
    offset_ = 0;
    writing.has_grown = true;
  }
  follows_newline_ = true;
}

void Canvas::go_up(int rows, Writing& writing) {
  move_to(offset_);
  for (; rows > 0 && (offset_ >= columns_ || line_ > first_); --rows) {
    offset_ += offset_ >= columns_ ? -columns_ : (rows_of(at(--line_)) - 1) * columns_;
  }
  first_live_ = line_;
  writing.change.first_line = std::min(writing.change.first_line, line_);
  writing.has_gone_up = writing.has_drawn = true;
}

bool Canvas::go_down() {
  if (offset_ / columns_ + 1 < rows_of(current())) {
    offset_ += columns_;
  } else if (line_ + 1 < end()) {
    ++line_;
    offset_ %= columns_;
  } else {
    return false;
  }
  return true;
}

void Canvas::erase(int from, int to) {
  std::vector<Cell>& cells = current().cells;
  if (from >= std::ssize(cells)) return;
  to >= std::ssize(cells) ? cells.resize(from) : std::fill(cells.begin() + from, cells.begin() + to, Cell());
}

}  // namespace idistrun::output
