// Carries one output stream of one worker to wherever it goes, and remembers how it ended.
#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <functional>
#include <memory>
#include <optional>

#include "launcher/output/sinks.hpp"
#include "launcher/output/stream_text.hpp"
#include "launcher/process/descriptor.hpp"

namespace idistrun::output {

class Relay : public std::enable_shared_from_this<Relay> {
 public:
  // Each of the pointers may be null.
  struct Plan {
    Console* console = nullptr;
    bool prompts = false;
    std::string prefix;
    std::shared_ptr<Destination> file;
    std::shared_ptr<Destination> filtered_file;
    std::vector<std::string> filters;
    std::shared_ptr<Destination> copy;  // of what the console gets, or would
    bool stamps_time = false;
    std::function<std::string(std::string_view bytes)> intercept;  // sees all first, and returns what to pass on

    // What the prefix leaves of the console's window.
    WindowSize window_size() const;
  };

  Relay(const boost::asio::any_io_executor& executor, OutputSinks& sinks, process::Descriptor pipe, Plan plan);

  // Reads whenever there is room for more. With no room, the pipe fills and the worker waits.
  void start();

  // Takes what the pipe holds now, room or not. A worker's exit is not the end of its pipe: a child may still have it.
  // From then on, the stream counts as ending.
  void drain();
  void close();
  // Both of those.
  void finish() {
    drain();
    close();
  }

  // Passes on what has come, to the last byte, and reads no more until resume().
  void hold();
  void resume(std::function<void()> closed);
  bool is_open() const { return pipe_.is_open(); }
  bool writes_to(const Console& console) const { return is_open() && plan_.console == &console; }

  // Passes on `text` as if the worker had written it, unless there is no room.
  void insert(std::string_view text);

  void match_window_size();
  std::string tail() const { return tail_.text(); }
  std::chrono::steady_clock::time_point last_output() const { return last_output_; }
  // Whether it has stopped reading for lack of room, and the pipe has filled since.
  bool is_full();
  bool is_shown() const { return plan_.console != nullptr; }

 private:
  void read_turn();
  bool has_room();
  bool read_once();
  void pass_on(std::string_view bytes);
  void write_filtered(const std::string& lines);

  OutputSinks& sinks_;
  boost::asio::posix::stream_descriptor pipe_;
  Plan plan_;
  std::optional<Console::Source> source_;
  Prefixer prefixer_;
  LineFilter filter_;
  Tail tail_;
  bool waits_for_room_ = false;
  bool is_held_ = false;
  std::function<void()> closed_;
  bool is_ending_ = false;
  std::chrono::steady_clock::time_point last_output_;
};

}  // namespace idistrun::output
