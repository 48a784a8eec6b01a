#include "launcher/output/line_merger.hpp"

#include <algorithm>
#include <utility>

namespace idistrun::output {
namespace {

using namespace std::chrono_literals;

constexpr auto prompt_quiet = 50ms;
constexpr auto terminal_timeout = 500ms;
constexpr auto file_timeout = 5s;
constexpr std::size_t bar_limit = 4096;
constexpr LineMerger::Source own_messages = -1;
constexpr auto npos = std::string_view::npos;

}  // namespace

void LineMerger::resize(WindowSize size) { (screen_ ? *screen_ : screen_.emplace()).resize(size); }

LineMerger::Source LineMerger::open(bool prompts) {
  streams_[next_source_].prompts = prompts;
  return next_source_++;
}

void LineMerger::add(Source source, std::string_view bytes, Time now, std::string& out, const std::string& tag) {
  Stream& stream = streams_.at(source);
  stream.tag = tag;
  if (!bytes.empty() && std::exchange(stream.cut, false) && bytes.front() == '\n') bytes.remove_prefix(1);
  const auto line_end = bytes.rfind('\n');
  const bool continues_bar = line_end == npos && stream.ready > 0 && stream.held[stream.ready - 1] != '\n';
  const bool draws = screen_ && (screen_->is_drawing(source) || has_cursor_control(bytes));
  if (continues_bar || draws || bytes.find('\r', line_end + 1) != npos) {
    stream.ready = stream.held.size() + bytes.size();
  } else if (line_end != npos) {
    stream.ready = stream.held.size() + line_end + 1;
  }
  stream.held += bytes;
  stream.last_input = now;
  held_bytes_ += bytes.size();
  if (advance(source, now, out)) advance_all(now, out);
}

void LineMerger::note_echo(Source source, std::string_view line, Time now, std::string& out) {
  if (!screen_ || owner_ != source || !line.ends_with('\n')) return;
  screen_->note_echo(source, line);
  owner_.reset();
  contested_since_.reset();
  advance_all(now, out);
}

void LineMerger::close(Source source, Time now, std::string& out) {
  streams_.at(source).closed = true;
  if (advance(source, now, out)) advance_all(now, out);
}

void LineMerger::interject(std::string_view lines, std::string& out) {
  // What workers wrote before comes first, whoever it was waiting for.
  for (auto& [source, stream] : streams_) emit(source, stream.closed ? stream.held.size() : stream.ready, out);
  make_room({}, out);
  screen_ ? screen_->write(own_messages, lines, {}, out) : void(out += lines);
}

void LineMerger::tick(Time now, std::string& out) {
  deadline_.reset();
  advance_all(now, out);
}

void LineMerger::advance_all(Time now, std::string& out) {
  // The owner first, since the end of its line frees the others.
  if (owner_ && streams_.contains(*owner_)) advance(*owner_, now, out);
  for (auto stream = streams_.begin(); stream != streams_.end();) advance((stream++)->first, now, out);
}

// Writes what is due from one source. Returns whether that may have freed others.
bool LineMerger::advance(Source source, Time now, std::string& out) {
  Stream& stream = streams_.at(source);
  const bool contested = contested_since_.has_value();
  const bool overfull = stream.held.size() - stream.ready > line_limit || held_bytes_ > held_limit;
  const bool eager = stream.prompts || screen_;
  const bool quiet = eager && now >= stream.last_input + prompt_quiet;

  std::size_t due = stream.ready;
  const bool continues_own_line = owner_ == source && stream.ready == 0;
  if (stream.closed || continues_own_line || (quiet && (!contested || stream.prompts)) ||
      (overfull && stream.ready == 0))
    due = stream.held.size();

  const auto owner = owner_ && owner_ != source && bar_.empty() ? streams_.find(*owner_) : streams_.end();
  const bool is_blocked = due > 0 && owner != streams_.end() && !owner->second.closed;
  // A prompt cannot be drawn again, since only the terminal knows what has been typed behind it.
  if (is_blocked && redraw_bars(source, owner->second.prompts, out)) {
    due = 0;
  } else if (is_blocked && !overfull) {
    // A second unfinished line is no reason to cut the first, unless someone has to answer it.
    if (stream.ready == 0 && !stream.closed && !stream.prompts) return false;
    if (!contested_since_) contested_since_ = now;
    const Time end = *contested_since_ + (screen_ ? terminal_timeout : file_timeout);
    if (now < end) {
      wake_at(end);
      return false;
    }
  }

  const auto owner_before = owner_;
  emit(source, due, out);
  if (eager && !stream.held.empty()) wake_at(std::max(stream.last_input, quiet ? now : Time()) + prompt_quiet);
  const bool closed = stream.closed;
  if (closed) streams_.erase(source);
  if (closed && screen_) screen_->close(source, out);
  if (owner_before && (owner_ != owner_before || (closed && owner_ == source))) {
    contested_since_.reset();
    return true;
  }
  return false;
}

// Takes all that the source holds, if that can go above the open line.
bool LineMerger::redraw_bars(Source source, bool is_withheld, std::string& out) {
  Stream& stream = streams_.at(source);
  if (!screen_ || stream.ready == 0 || !screen_->redraw(source, stream.held, stream.tag, is_withheld, out))
    return false;
  release(stream, stream.held.size());
  // Half of a redraw may have looked like a line that waits.
  const auto waits = [](const auto& each) { return each.second.ready > 0; };
  if (contested_since_ && std::ranges::none_of(streams_, waits)) contested_since_.reset();
  return true;
}

void LineMerger::emit(Source source, std::size_t size, std::string& out) {
  if (size == 0) return;
  Stream& stream = streams_.at(source);
  const std::string_view bytes(stream.held.data(), size);
  if (owner_ != source) make_room(bytes, out);
  if (screen_) {
    screen_->write(source, bytes, stream.tag, out);
    owner_ = screen_->has_plain_open_line(source) ? std::optional(source) : std::nullopt;
  } else {
    write_plain(source, bytes, out);
  }
  release(stream, size);
}

void LineMerger::release(Stream& stream, std::size_t size) {
  stream.held.erase(0, size);
  stream.held.shrink_to_fit();  // or one long line would pin its memory for good
  stream.ready -= std::min(stream.ready, size);
  held_bytes_ -= size;
}

void LineMerger::write_plain(Source source, std::string_view bytes, std::string& out) {
  out += bytes;
  const auto line_end = bytes.rfind('\n');
  const std::string_view open_line = bytes.substr(line_end + 1);
  if (line_end != npos) bar_.clear();
  // A bar may end each drawing with '\r' instead of starting with one.
  const auto drawing = open_line.rfind('\r', open_line.find_last_not_of('\r'));
  if (drawing != npos) {
    bar_ = open_line.substr(drawing, bar_limit);
  } else if (open_line.ends_with('\r')) {
    bar_ = open_line.substr(open_line.size() - std::min(open_line.size(), bar_limit));
  } else if (!bar_.empty()) {
    bar_ += open_line.substr(0, bar_limit - bar_.size());
  }
  owner_ = open_line.empty() ? std::nullopt : std::optional(source);
}

void LineMerger::make_room(std::string_view coming, std::string& out) {
  if (!owner_) return;
  // One bar may draw over another.
  const bool overdraws = !bar_.empty() && coming.find('\n') == npos &&
                         (coming.starts_with('\r') || (bar_.ends_with('\r') && coming.ends_with('\r')));
  if (!screen_ && !overdraws) out += '\n';
  if (const auto owner = streams_.find(*owner_); owner != streams_.end()) {
    if (screen_) screen_->write(*owner_, "\n", owner->second.tag, out);
    owner->second.cut = owner->second.held.empty();
  }
  owner_.reset();
  bar_.clear();
  contested_since_.reset();
}

void LineMerger::wake_at(Time time) { deadline_ = std::min(deadline_.value_or(time), time); }

}  // namespace idistrun::output
