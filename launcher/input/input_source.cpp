#include "launcher/input/input_source.hpp"

#include <algorithm>
#include <set>
#include <utility>

namespace idistrun::input {

InputSource::InputSource(const boost::asio::any_io_executor& executor, Send send)
    : send_(std::move(send)), epoll_(executor), look_again_(executor, [this] { send_more(); }) {}

void InputSource::hear(int node, int process, const control::InputProgress& progress) {
  if (progress.generation < generation_) return;
  if (std::exchange(generation_, progress.generation) != progress.generation) {
    readers_.clear();
    sent_ = taken_ = borrowed_ = 0;
    has_ended_ = false;
  }
  readers_[node] = {process, progress};
  const std::uint64_t furthest = std::clamp(progress.furthest, taken_, sent_);
  const std::uint64_t read = furthest - std::exchange(taken_, furthest), gone = std::min(read, borrowed_);
  borrowed_ -= gone;
  input().take(read - gone);
  send_more();
}

InputPeek& InputSource::input() {
  if (!stdin_) epoll_.assign(stdin_.emplace().open_epoll().release());
  return *stdin_;
}

void InputSource::lend(bool is_lent) {
  is_lent_ = is_lent;
  send_more();
}

void InputSource::read_line(std::function<void(const std::string&)> done) {
  line_reader_ = std::move(done);
  send_more();
}

void InputSource::continue_line() {
  constexpr std::size_t line_limit = std::size_t{64} << 10;
  while (!line_.ends_with('\n') && line_.size() < line_limit) {
    auto bytes = input().look(line_limit - line_.size());
    if (!bytes) return wait();
    if (bytes->empty()) break;
    bytes->resize(std::min(bytes->find('\n'), bytes->size() - 1) + 1);
    input().take(bytes->size());
    borrowed_ = std::min<std::uint64_t>(borrowed_ + bytes->size(), sent_ - taken_);
    line_ += *bytes;
  }
  std::exchange(line_reader_, nullptr)(std::exchange(line_, {}));
}

// A look starts at what has not been taken, so the next must wait until some reader has had all of the last.
std::size_t InputSource::room() const {
  if (has_ended_ || taken_ < sent_) return 0;
  std::optional<std::uint64_t> lag;
  for (const auto& [_, reader] : readers_) {
    if (std::ssize(readers_) < reader.progress.nodes) return 0;
    if (const auto slowest = reader.progress.slowest)
      lag = std::max(lag.value_or(0), sent_ - std::min(sent_, *slowest));
  }
  return lag && *lag < control::input_window ? control::input_window - *lag : 0;
}

void InputSource::send_more() {
  if (line_reader_) return continue_line();
  const std::size_t limit = is_lent_ ? 0 : room();
  if (limit == 0) return;
  auto bytes = input().look(limit);
  if (!bytes) return wait();
  sent_ += bytes->size();
  has_ended_ = bytes->empty();
  const control::Input input{generation_, std::move(*bytes)};
  std::set<int> processes;
  for (const auto& [_, reader] : readers_) {
    if (reader.progress.slowest) processes.insert(reader.process);
  }
  for (const int process : processes) send_(process, input);
}

void InputSource::wait() {
  constexpr std::chrono::milliseconds background_pause{200};
  if (InputPeek::is_lent()) return look_again_.set(net::Alarm::Time::clock::now() + background_pause);
  if (std::exchange(is_waiting_, true)) return;
  epoll_.async_wait(boost::asio::posix::stream_descriptor::wait_read, [this](boost::system::error_code /*error*/) {
    is_waiting_ = false;
    send_more();
  });
}

}  // namespace idistrun::input
