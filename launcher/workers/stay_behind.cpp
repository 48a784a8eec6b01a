#include "launcher/workers/stay_behind.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <utility>

#include "launcher/output/message.hpp"
#include "launcher/process/guardian.hpp"

namespace idistrun::workers {

StayBehind::StayBehind(const job::JobSpec& spec, output::OutputSinks& sinks, events::Journal& journal,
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

void StayBehind::open_late_output() {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::temp_directory_path(error);
  late_output_path_ = (error ? "/tmp" : folder) / "idistrun-output-XXXXXX";
  late_output_ = process::Descriptor(mkostemp(late_output_path_.data(), O_CLOEXEC | O_APPEND));
}

void StayBehind::begin(int code) {
  code_ = code;
  has_begun_ = true;
  dup2(null_.get(), STDIN_FILENO);
  release_streams();
  for (const auto& relay : relays_) relay->resume([this] { sinks_.flush([this] { release_streams(); }); });
  process::dismiss_guardian(code_);
}

void StayBehind::end() {
  sinks_.flush([this] { std::exit(code_); });
}

// Whoever reads our stdout or stderr waits for its end, so each is kept only while something can still write to it.
void StayBehind::release_streams() {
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

}  // namespace idistrun::workers
