// The end of launcher/control/input.hpp that has the workers: a pipe for each reader that cannot have our own stdin.
//
// A pipe holds one page, so it turns writable just when its reader has read all that it was given.
#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launcher/events/journal.hpp"
#include "launcher/input/input_source.hpp"
#include "launcher/job/worker.hpp"
#include "launcher/process/descriptor.hpp"

namespace idistrun::input {

// Must live as long as the event loop runs.
class WorkerInput {
 public:
  WorkerInput(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, events::Journal& journal);

  // The stdin for a worker that is to read, or none if that is our own. Throws std::system_error.
  process::Descriptor open();
  // Once a generation's workers have been started, and once they have ended.
  void start(const job::RankAssignment& assignment);
  void stop();

  void add(const control::Input& input);
  InputSource& own_stdin() { return own_stdin_; }

 private:
  struct Reader {
    boost::asio::posix::stream_descriptor pipe;
    std::uint64_t written = 0;
    std::uint64_t read = 0;
    bool is_waiting = false;
  };

  static void count_read(Reader& reader);
  std::uint64_t received() const { return first_ + bytes_.size(); }
  void feed_all();
  void feed_when_writable(const std::shared_ptr<Reader>& reader);
  void feed(const std::shared_ptr<Reader>& reader);
  void report();

  boost::asio::any_io_executor executor_;
  const job::JobSpec& spec_;
  events::Journal& journal_;
  InputSource own_stdin_;
  net::Alarm look_again_;

  std::vector<std::shared_ptr<Reader>> readers_;
  std::optional<control::InputProgress> reported_;  // set while a generation is being fed
  std::string bytes_;                               // from the offset first_ on
  std::uint64_t first_ = 0;
  bool has_ended_ = false;
};

}  // namespace idistrun::input
