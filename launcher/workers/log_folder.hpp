// torchrun's layout: ROOT/RUNID_XXXXXXXX/attempt_N/LOCAL_RANK/. A temporary root that holds no logs is removed.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <boost/asio/any_io_executor.hpp>
#include <boost/asio/post.hpp>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "launcher/events/journal.hpp"
#include "launcher/job/spec.hpp"
#include "launcher/machine/this_machine.hpp"

namespace idistrun::workers {

namespace fs = std::filesystem;

class LogFolder {
 public:
  static constexpr const char* error_file = "error.json";

  struct Attempt {
    fs::path path;            // with a folder for each local rank
    bool takes_logs = false;  // if not, only error files go there
  };

  LogFolder(boost::asio::any_io_executor executor, const job::JobSpec& spec, events::Journal& journal)
      : executor_(std::move(executor)), spec_(spec), journal_(journal) {}

  // On any thread. Nothing if no folder can be written, which is said once and ends nothing.
  std::optional<Attempt> open_attempt(int restarts) {
    const std::lock_guard lock(mutex_);
    if (!spec_.output.keeps_files || is_closed_) return std::nullopt;
    remove_scratch();
    const std::string& chosen = spec_.output.log_dir;
    if (!chosen.empty() || wants_logs()) {
      try {
        // Absolute, since a worker may change its folder before it writes its error file.
        if (run_.empty()) {
          run_ = make_run_folder(chosen.empty() ? make_temporary_root() : fs::absolute(chosen).lexically_normal());
        }
        const fs::path attempt = make_attempt(run_, restarts);
        boost::asio::post(executor_, [this, attempt] { journal_.detail("logs are in " + attempt.string()); });
        return Attempt{attempt, true};
      } catch (const fs::filesystem_error& error) {
        warn_once(fmt::format("cannot write logs to {}: {}; the job goes on, with its output shown here",
                              chosen.empty() ? error.path1().string() : chosen, error.code().message()));
      }
    }
    try {
      scratch_ = make_temporary_root();
      return Attempt{make_attempt(make_run_folder(scratch_), restarts), false};
    } catch (const fs::filesystem_error& error) {
      warn_once(fmt::format("cannot write to {}: {}; the job goes on without error files; set TMPDIR or --log-dir",
                            error.path1().string(), error.code().message()));
      return std::nullopt;
    }
  }

  // Removes what is temporary, unless an open_attempt() is stuck. No attempt is opened afterwards.
  void close() {
    // By the system's clock, since TSan does not know the call that takes a steady one.
    const std::unique_lock lock(mutex_, std::chrono::system_clock::now() + std::chrono::seconds(2));
    if (!lock) return;
    is_closed_ = true;
    remove_scratch();
  }

 private:
  void remove_scratch() {
    std::error_code ignored;
    if (!scratch_.empty()) fs::remove_all(std::exchange(scratch_, {}), ignored);
  }

  void warn_once(const std::string& text) {
    if (!std::exchange(warned_, true)) boost::asio::post(executor_, [this, text] { journal_.warn(text); });
  }

  // These throw fs::filesystem_error.
  fs::path make_run_folder(const fs::path& root) const {
    std::string name = spec_.rendezvous.run_id + "_";
    std::ranges::replace(name, '/', '_');
    name += machine::random_digits(4);
    fs::create_directories(root / name);
    return root / name;
  }

  fs::path make_attempt(const fs::path& run, int restarts) const {
    fs::path attempt = run / fmt::format("attempt_{}", restarts);
    fs::create_directories(attempt);
    for (int rank = 0; rank < spec_.workers; ++rank) {
      // A regrouping is no restart, so its generation gets the folder of the last.
      if (!fs::create_directory(attempt / std::to_string(rank)))
        fs::remove(attempt / std::to_string(rank) / error_file);
    }
    return attempt;
  }

  fs::path make_temporary_root() const {
    const auto variable = cli::variable_setting(spec_.environment, "TMPDIR");
    // Schedulers pass on a TMPDIR that exists only on the submitting host.
    std::error_code ignored;
    const fs::path parent =
        variable && fs::is_directory(variable->value, ignored) ? fs::absolute(variable->value) : "/tmp";
    std::string name = parent / "torchelastic_XXXXXX";
    if (!mkdtemp(name.data())) throw fs::filesystem_error("mkdtemp", parent, {errno, std::generic_category()});
    return name;
  }

  bool wants_logs() const {
    return std::ranges::any_of(spec_.output.out_routes, &job::Redirection::to_file) ||
           std::ranges::any_of(spec_.output.err_routes, &job::Redirection::to_file);
  }

  boost::asio::any_io_executor executor_;
  const job::JobSpec& spec_;
  events::Journal& journal_;
  std::timed_mutex mutex_;  // for all below
  bool is_closed_ = false;
  fs::path run_;
  fs::path scratch_;  // temporary, and for error files only
  bool warned_ = false;
};

}  // namespace idistrun::workers
