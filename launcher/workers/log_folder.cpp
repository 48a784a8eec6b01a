#include "launcher/workers/log_folder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/asio/post.hpp>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "launcher/machine/this_machine.hpp"

namespace idistrun::workers {
namespace fs = std::filesystem;

std::optional<LogFolder::Attempt> LogFolder::open_attempt(int restarts) {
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

void LogFolder::close() {
  // By the system's clock, since TSan does not know the call that takes a steady one.
  const std::unique_lock lock(mutex_, std::chrono::system_clock::now() + std::chrono::seconds(2));
  if (!lock) return;
  is_closed_ = true;
  remove_scratch();
}

void LogFolder::warn_once(const std::string& text) {
  if (!std::exchange(warned_, true)) boost::asio::post(executor_, [this, text] { journal_.warn(text); });
}

void LogFolder::remove_scratch() {
  std::error_code ignored;
  if (!scratch_.empty()) fs::remove_all(std::exchange(scratch_, {}), ignored);
}

fs::path LogFolder::make_run_folder(const fs::path& root) const {
  std::string name = spec_.rendezvous.run_id + "_";
  std::ranges::replace(name, '/', '_');
  name += machine::random_digits(4);
  fs::create_directories(root / name);
  return root / name;
}

fs::path LogFolder::make_attempt(const fs::path& run, int restarts) const {
  fs::path attempt = run / fmt::format("attempt_{}", restarts);
  fs::create_directories(attempt);
  for (int rank = 0; rank < spec_.workers; ++rank) fs::create_directory(attempt / std::to_string(rank));
  return attempt;
}

fs::path LogFolder::make_temporary_root() const {
  const auto variable = cli::variable_setting(spec_.environment, "TMPDIR");
  // Schedulers pass on a TMPDIR that exists only on the submitting host.
  std::error_code ignored;
  const fs::path parent =
      variable && fs::is_directory(variable->value, ignored) ? fs::absolute(variable->value) : "/tmp";
  std::string name = parent / "torchelastic_XXXXXX";
  if (!mkdtemp(name.data())) throw fs::filesystem_error("mkdtemp", parent, {errno, std::generic_category()});
  return name;
}

bool LogFolder::wants_logs() const {
  return std::ranges::any_of(spec_.output.out_routes, &job::Redirection::to_file) ||
         std::ranges::any_of(spec_.output.err_routes, &job::Redirection::to_file);
}

}  // namespace idistrun::workers
