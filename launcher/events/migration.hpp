// Event logs from before the field `cause` have only English. This reads the typed fields out of that.
// The words in migration.cpp are those of such logs, so they stay as they are when the launcher's messages change.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "launcher/events/log_line.hpp"

namespace idistrun::events {

class LogMigration {
 public:
  // For each line in turn. One that has a cause is left alone.
  void apply(LogLine& line);

 private:
  // By host and run id. The oldest logs give a generation's reason only in the warning before it.
  std::map<std::pair<std::string, std::string>, std::string> last_reason_;
};

}  // namespace idistrun::events
