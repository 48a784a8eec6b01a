// Appends to the remote launcher's --events file the lines of the nodes that do not share it.
#pragma once

#include <fstream>
#include <memory>

#include "launcher/control/reports.hpp"
#include "launcher/events/log_marker.hpp"
#include "launcher/job/remote_spec.hpp"
#include "launcher/output/sinks.hpp"

namespace idistrun::remote {

class LogCopy {
 public:
  // Before any node has its request. A folder that only the nodes have is no error.
  LogCopy(const job::RemoteSpec& spec, output::OutputSinks& sinks) : sinks_(sinks) {
    const auto& log = spec.first.output.events_file;
    if (!log) return;
    std::error_code ignored;
    const auto status = std::filesystem::status(log->value, ignored);
    if (exists(status) && !is_regular_file(status)) return;
    marker_ = events::log_marker(log->value, control::make_mark(spec.id));
    if (std::ofstream(marker_)) file_ = std::make_shared<output::Destination>(log->value);
  }
  LogCopy(const LogCopy&) = delete;
  LogCopy& operator=(const LogCopy&) = delete;
  ~LogCopy() { remove_marker(); }

  void append(const std::string& line) {
    if (file_) sinks_.events().write(file_, line);
  }

  void remove_marker() noexcept {
    if (std::error_code ignored; file_) std::filesystem::remove(marker_, ignored);
  }

 private:
  output::OutputSinks& sinks_;
  std::filesystem::path marker_;
  std::shared_ptr<output::Destination> file_;
};

}  // namespace idistrun::remote
