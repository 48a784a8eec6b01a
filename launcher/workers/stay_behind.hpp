// After a success, what the workers left running is left to finish. If it still holds their streams, the agent stays
// to pass on what it writes, while the guardian returns to whoever started us.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "launcher/events/journal.hpp"
#include "launcher/output/relay.hpp"

namespace idistrun::workers {

// Must live as long as the event loop runs.
class StayBehind {
 public:
  // Names what is left, and holds its streams, so that the job's own output can be flushed.
  StayBehind(const job::JobSpec& spec, output::OutputSinks& sinks, events::Journal& journal,
             std::vector<std::shared_ptr<output::Relay>> relays);

  // Once that is done. The guardian returns `code`, which tells of any lost output. Exits when the last of the streams
  // has ended, which may be at once.
  void begin(int code);
  // For a stop signal.
  void end();
  bool has_begun() const { return has_begun_; }

 private:
  void open_late_output();
  void release_streams();

  const job::JobSpec& spec_;
  output::OutputSinks& sinks_;
  std::vector<std::shared_ptr<output::Relay>> relays_;
  process::Descriptor null_ = process::open_null();
  // ssh and srun return only when their streams end, so under a remote launcher this file takes the place of those.
  process::Descriptor late_output_;
  std::string late_output_path_;
  bool has_begun_ = false;
  int code_ = 0;
};

}  // namespace idistrun::workers
