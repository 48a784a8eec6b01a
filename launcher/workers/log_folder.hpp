// torchrun's layout: ROOT/RUNID_XXXXXXXX/attempt_N/LOCAL_RANK/. A temporary root that holds no logs is removed.
#pragma once

#include <boost/asio/any_io_executor.hpp>
#include <filesystem>
#include <mutex>
#include <optional>

#include "launcher/events/journal.hpp"
#include "launcher/job/spec.hpp"

namespace idistrun::workers {

class LogFolder {
 public:
  struct Attempt {
    std::filesystem::path path;  // with a folder for each local rank
    bool takes_logs = false;     // if not, only error files go there
  };

  LogFolder(boost::asio::any_io_executor executor, const job::JobSpec& spec, events::Journal& journal)
      : executor_(std::move(executor)), spec_(spec), journal_(journal) {}

  // On any thread. Nothing if no folder can be written, which is said once and ends nothing.
  std::optional<Attempt> open_attempt(int restarts);
  // Removes what is temporary, unless an open_attempt() is stuck. No attempt is opened afterwards.
  void close();

 private:
  void remove_scratch();
  void warn_once(const std::string& text);
  // These throw std::filesystem::filesystem_error.
  std::filesystem::path make_run_folder(const std::filesystem::path& root) const;
  std::filesystem::path make_attempt(const std::filesystem::path& run, int restarts) const;
  std::filesystem::path make_temporary_root() const;
  bool wants_logs() const;

  boost::asio::any_io_executor executor_;
  const job::JobSpec& spec_;
  events::Journal& journal_;
  std::timed_mutex mutex_;  // for all below
  bool is_closed_ = false;
  std::filesystem::path run_;
  std::filesystem::path scratch_;  // temporary, and for error files only
  bool warned_ = false;
};

}  // namespace idistrun::workers
