// Lends our stdin and stdout to one debugger at a time. launcher/hook/debugger.py connects each time that pdb stops,
// and hangs up when the program goes on.
//
// We send one letter when it is the debugger's turn. With T comes our stdin, which is a terminal. K tells it to keep
// its own streams. After T or P it may send text to show, and two control characters: one asks for a line of input,
// which we end with a newline or with EOT, and the other says that it will stop again soon.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "launcher/events/journal.hpp"
#include "launcher/input/input_source.hpp"
#include "launcher/output/sinks.hpp"
#include "launcher/tunnel/visitor.hpp"
#include "rendezvous/net/alarm.hpp"

namespace idistrun::tunnel {

// Must live as long as the event loop runs.
class DebugConsole {
 public:
  // `changed` hears whether any prompt is open, each time that this changes.
  DebugConsole(const job::OutputSpec& spec, output::OutputSinks& sinks, events::Journal& journal,
               input::InputSource& input, std::function<void(bool is_open)> changed);

  void admit(Visitor visitor);
  // Passes a Ctrl-C to the open prompts. Returns whether there was one.
  bool interrupt() const;
  // At the job's end, so that no output waits for a prompt to be answered.
  void close();

 private:
  using Guest = std::shared_ptr<Visitor>;

  void listen(const Guest& guest);
  void hear(const Guest& guest, std::string_view bytes);
  void leave(const Guest& guest);
  void advance();
  void tell_change();

  const job::OutputSpec& spec_;
  output::OutputSinks& sinks_;
  events::Journal& journal_;
  input::InputSource& input_;
  std::function<void(bool)> changed_;
  bool is_open_ = false;
  net::Alarm alarm_;
  std::optional<output::Console::Source> source_;
  std::deque<Guest> waiting_;
  Guest current_;
  std::vector<Guest> on_own_streams_;
  // A rank keeps its turn from one step to the next, but not for long, since the step may need a rank that waits here.
  std::optional<int> stepping_;
};

}  // namespace idistrun::tunnel
