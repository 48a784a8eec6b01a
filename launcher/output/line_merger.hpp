// Merges many byte streams into one, in whole lines that never mix, without holding back prompts or progress bars.
//
// At most one source, the owner, has an unfinished line on show. If that is a progress bar (it holds a '\r'), others
// go ahead at once. If it is plain text they wait for its end, though not for ever. One source alone passes unchanged.
// On a terminal, this decides only when bytes are shown, and a Screen decides where. There a bar cuts no line.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/output/screen.hpp"

namespace idistrun::output {

// Above these, an unfinished line is written as it is, and another source may then cut it.
inline constexpr std::size_t line_limit = std::size_t{1} << 20;
inline constexpr std::size_t held_limit = std::size_t{8} << 20;  // for all sources together

// Every function that changes something appends what is then due to `out`.
class LineMerger {
 public:
  using Time = std::chrono::steady_clock::time_point;
  using Source = std::size_t;

  // From now on the destination is a terminal, of this size.
  void resize(WindowSize size);

  // An unfinished plain line is shown after a short quiet on a terminal, or if its source `prompts`.
  Source open(bool prompts);
  // On a terminal, `tag` goes before each of its lines.
  void add(Source source, std::string_view bytes, Time now, std::string& out, const std::string& tag = {});
  // The user has typed `line` at the source's prompt, and the terminal has shown it.
  void note_echo(Source source, std::string_view line, Time now, std::string& out);
  void close(Source source, Time now, std::string& out);

  // Whole lines that wait for nobody.
  void interject(std::string_view lines, std::string& out);

  void tick(Time now, std::string& out);
  std::optional<Time> deadline() const { return deadline_; }

 private:
  struct Stream {
    std::string held;
    std::string tag;
    std::size_t ready = 0;  // how much of `held` is whole lines, or a bar
    Time last_input;
    bool prompts = false;
    bool closed = false;
    bool cut = false;  // we ended its last line for it
  };

  bool advance(Source source, Time now, std::string& out);
  bool redraw_bars(Source source, bool is_withheld, std::string& out);
  void emit(Source source, std::size_t size, std::string& out);
  void release(Stream& stream, std::size_t size);
  void write_plain(Source source, std::string_view bytes, std::string& out);
  void make_room(std::string_view coming, std::string& out);
  void advance_all(Time now, std::string& out);
  void wake_at(Time time);

  std::optional<Screen> screen_;
  std::map<Source, Stream> streams_;
  Source next_source_ = 0;
  std::size_t held_bytes_ = 0;
  std::optional<Source> owner_;
  std::string bar_;  // the owner's line from its last '\r'; empty unless it is a bar, and on a terminal
  std::optional<Time> contested_since_;
  std::optional<Time> deadline_;
};

}  // namespace idistrun::output
