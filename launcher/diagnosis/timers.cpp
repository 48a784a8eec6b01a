#include "launcher/diagnosis/timers.hpp"

#include <algorithm>
#include <climits>
#include <csignal>
#include <nlohmann/json.hpp>

namespace idistrun::diagnosis {
namespace {

// 0 unless it is a number from 1 to `highest`.
int positive(const nlohmann::json& number, int highest) {
  return number.is_number_integer() && number > 0 && number <= highest ? number.get<int>() : 0;
}

}  // namespace

void Timers::take(std::string_view bytes) {
  for (const char byte : bytes) {
    if (byte == '\n') {
      take_line();
      line_.clear();
    } else if (line_.size() < line_limit) {
      line_ += byte;
    }
  }
}

void Timers::take_line() try {
  const auto request = nlohmann::json::parse(line_);
  const Timer timer{positive(request.at("pid"), INT_MAX), request.at("scope_id").get<std::string>(),
                    request.at("expiration_time").get<double>(), positive(request.at("signal"), NSIG - 1)};
  timers_.erase({timer.pid, timer.scope});
  // A time below zero releases the timer, and one without a signal ends nothing.
  if (timer.pid != 0 && timer.expiry >= 0 && timer.signal != 0 && timers_.size() < count_limit) {
    timers_.emplace(std::pair(timer.pid, timer.scope), timer);
  }
} catch (const nlohmann::json::exception&) {
  return;
}

std::vector<Timer> Timers::remove_expired(double now) {
  std::vector<Timer> expired;
  for (const auto& [_, timer] : timers_) {
    if (timer.expiry <= now) expired.push_back(timer);
  }
  for (const Timer& timer : expired) timers_.erase({timer.pid, timer.scope});
  std::ranges::sort(expired, {}, &Timer::expiry);
  return expired;
}

}  // namespace idistrun::diagnosis
