// After a success, what the workers left running is left to finish. If it still holds their streams, the agent stays
// to pass on what it writes, while the guardian returns to whoever started us.
#pragma once

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "launcher/events/journal.hpp"
#include "launcher/output/message.hpp"
#include "launcher/output/relay.hpp"
#include "launcher/process/guardian.hpp"

namespace idistrun::workers {

// Must live as long as the event loop runs.
class StayBehind {
 public:
  // Names what is left, and holds its streams, so that the job's own output can be flushed.
  StayBehind(const job::JobSpec& spec, output::OutputSinks& sinks, events::Journal& journal,
             std::vector<std::shared_ptr<output::Relay>> relays)
      : spec_(spec), sinks_(sinks), relays_(std::move(relays)) {
    for (const auto& relay : relays_) relay->hold();
    const std::string names = process::name_processes(process::descendants());
    if (names.empty()) return;
    if (spec_.control && std::ranges::any_of(relays_, &output::Relay::is_open)) open_late_output();
    journal.warn(fmt::format("left running: {}; {}--no-keep-descendants ends such processes with the job",
                             output::one_line(names),
                             late_output_ ? "any more output goes to " + late_output_path_ + "; " : ""));
  }

  // Once that is done. The guardian returns `code`, which tells of any lost output. Exits when the last of the streams
  // has ended, which may be at once.
  void begin(int code) {
    code_ = code;
    has_begun_ = true;
    dup2(null_.get(), STDIN_FILENO);
    release_streams();
    for (const auto& relay : relays_) relay->resume([this] { sinks_.flush([this] { release_streams(); }); });
    process::dismiss_guardian(code_);
  }

  // For a stop signal.
  void end() {
    sinks_.flush([this] { std::exit(code_); });
  }

  bool has_begun() const { return has_begun_; }

 private:
  void open_late_output() {
    std::error_code error;
    const std::filesystem::path folder = std::filesystem::temp_directory_path(error);
    late_output_path_ = (error ? "/tmp" : folder) / "idistrun-output-XXXXXX";
    late_output_ = process::Descriptor(mkostemp(late_output_path_.data(), O_CLOEXEC | O_APPEND));
  }

  // Whoever reads our stdout or stderr waits for its end, so each is kept only while something can still write to it.
  void release_streams() {
    if (std::ranges::none_of(relays_, &output::Relay::is_open)) {
      if (late_output_ && lseek(late_output_.get(), 0, SEEK_END) == 0) unlink(late_output_path_.c_str());
      process::dismiss_guardian(code_);
      std::exit(code_);
    }
    for (const auto& [descriptor, console] :
         {std::pair(STDOUT_FILENO, &sinks_.out()), std::pair(STDERR_FILENO, &sinks_.err())}) {
      const auto writes_there = [&target = *console](const auto& relay) { return relay->writes_to(target); };
      if (spec_.control || std::ranges::none_of(relays_, writes_there)) {
        dup2(late_output_ ? late_output_.get() : null_.get(), descriptor);
      }
    }
  }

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
