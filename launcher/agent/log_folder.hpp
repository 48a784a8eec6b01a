// torchrun's layout: ROOT/RUNID_XXXXXXXX/attempt_N/LOCAL_RANK/. A temporary root that holds no logs is removed.
#pragma once

#include <filesystem>
#include <optional>

#include "launcher/agent/journal.hpp"
#include "launcher/job/spec.hpp"

namespace idistrun::agent {

class LogFolder {
 public:
  struct Attempt {
    std::filesystem::path path;  // with a folder for each local rank
    bool takes_logs = false;     // if not, only error files go there
  };

  LogFolder(const job::JobSpec& spec, Journal& journal) : spec_(spec), journal_(journal) {}

  // Nothing if no folder can be written, which is said once and ends nothing.
  std::optional<Attempt> open_attempt(int restarts);
  void remove_scratch();

 private:
  // These throw std::filesystem::filesystem_error.
  std::filesystem::path make_run_folder(const std::filesystem::path& root) const;
  std::filesystem::path make_attempt(const std::filesystem::path& run, int restarts) const;
  std::filesystem::path make_temporary_root() const;
  bool wants_logs() const;

  const job::JobSpec& spec_;
  Journal& journal_;
  std::filesystem::path run_;
  std::filesystem::path scratch_;  // temporary, and for error files only
  bool warned_ = false;
};

}  // namespace idistrun::agent
