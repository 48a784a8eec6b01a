// One line of the event log, to and from JSON.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "launcher/events/event.hpp"

namespace idistrun::events {

// Events and fields may be added within a version.
inline constexpr int log_version = 1;

struct LogLine {
  int version = 0;
  double time = 0;  // in seconds since the epoch
  std::string event;
  std::string host;
  std::string run_id;
  std::optional<JobEvent> body;  // nothing if `event` is not a name that we know
  bool has_cause = false;
};
BOOST_DESCRIBE_STRUCT(LogLine, (), (version, time, event, host, run_id))

// With the time now, and a newline.
std::string encode_line(const JobEvent& event, const std::string& host, const std::string& run_id);

// Takes any text. A field that is missing, or of another type, keeps its default.
LogLine decode_line(std::string_view text);

// Event logs from before the field `cause` have only English. This reads the typed fields out of that.
class LogMigration {
 public:
  // For each line in turn. One that has a cause is left alone.
  void apply(LogLine& line);

 private:
  // By host and run id. The oldest logs give a generation's reason only in the warning before it.
  std::map<std::pair<std::string, std::string>, std::string> last_reason_;
};

}  // namespace idistrun::events
