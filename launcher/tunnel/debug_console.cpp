#include "launcher/tunnel/debug_console.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "runtime/base/unix_socket.hpp"

namespace idistrun::tunnel {
namespace {

constexpr char wants_line = '\x01', will_step = '\x02';
constexpr std::string_view end_of_input = "\x04";
constexpr std::chrono::seconds step_time{2};

}  // namespace

DebugConsole::DebugConsole(const job::OutputSpec& spec, output::OutputSinks& sinks, events::Journal& journal,
                           input::InputSource& input, std::function<void(bool)> changed)
    : spec_(spec),
      sinks_(sinks),
      journal_(journal),
      input_(input),
      changed_(std::move(changed)),
      alarm_(sinks.executor(), [this] {
        stepping_.reset();
        advance();
      }) {}

void DebugConsole::admit(Visitor visitor) {
  const auto guest = std::make_shared<Visitor>(std::move(visitor));
  listen(guest);
  if (spec_.stdin_rank.value_or(job::OutputSpec::all_ranks) == job::OutputSpec::all_ranks) {
    idist::unix_socket::send(guest->socket.native_handle(), "K");
    on_own_streams_.push_back(guest);
    return tell_change();
  }
  guest->rank == stepping_ ? waiting_.push_front(guest) : waiting_.push_back(guest);
  advance();
}

bool DebugConsole::interrupt() const {
  if (current_) current_->interrupt();
  for (const Guest& guest : on_own_streams_) guest->interrupt();
  return is_open_;
}

void DebugConsole::tell_change() {
  const bool is_open = current_ || !on_own_streams_.empty();
  if (std::exchange(is_open_, is_open) != is_open) changed_(is_open);
}

void DebugConsole::close() {
  if (source_) sinks_.out().close(*std::exchange(source_, std::nullopt));
  input_.read_line(nullptr);
  waiting_.clear();
  current_.reset();
  on_own_streams_.clear();
  tell_change();
}

void DebugConsole::listen(const Guest& guest) {
  guest->socket.async_wait(Socket::wait_read, [this, guest](boost::system::error_code /*error*/) {
    if (guest == current_ && sinks_.is_full(sinks_.out().writer(), false))
      return sinks_.wait_for_room([this, guest] { listen(guest); });
    constexpr std::size_t read_size = std::size_t{64} << 10;
    const auto received = idist::unix_socket::receive(guest->socket.native_handle(), read_size);
    if (received && received->text.empty()) return leave(guest);
    if (received && guest == current_) hear(guest, received->text);
    listen(guest);
  });
}

void DebugConsole::hear(const Guest& guest, std::string_view bytes) {
  std::string text(bytes);
  const bool asks = std::erase(text, wants_line) > 0;
  if (std::erase(text, will_step) > 0) stepping_ = guest->rank;
  if (!source_) source_ = sinks_.out().open(true);
  if (!text.empty()) sinks_.out().add(*source_, text);
  if (!asks) return;
  input_.read_line([this, socket = guest->socket.native_handle()](const std::string& line) {
    if (source_ && isatty(STDIN_FILENO) != 0) sinks_.out().note_echo(*source_, line);
    idist::unix_socket::send(socket, line.ends_with('\n') ? line : line + std::string(end_of_input));
  });
}

void DebugConsole::leave(const Guest& guest) {
  std::erase(waiting_, guest);
  std::erase(on_own_streams_, guest);
  const bool had_turn = guest == current_;
  if (had_turn) current_.reset();
  tell_change();
  if (!had_turn) return;
  input_.read_line(nullptr);
  if (source_) sinks_.out().close(*std::exchange(source_, std::nullopt));
  if (stepping_) alarm_.set(net::Alarm::Time::clock::now() + step_time);
  advance();
}

void DebugConsole::advance() {
  if (current_) return;
  input_.lend(stepping_ || !waiting_.empty());
  if (waiting_.empty() || (stepping_ && waiting_.front()->rank != stepping_)) return;
  current_ = std::move(waiting_.front());
  waiting_.pop_front();
  tell_change();
  alarm_.set(std::nullopt);
  if (!std::exchange(stepping_, std::nullopt))
    journal_.inform(fmt::format("rank {} on {} is in the debugger", current_->rank, current_->host));
  const bool shares_terminal = current_->is_local && isatty(STDIN_FILENO) != 0;
  idist::unix_socket::send(current_->socket.native_handle(), shares_terminal ? "T" : "P",
                           shares_terminal ? std::vector{STDIN_FILENO} : std::vector<int>());
}

}  // namespace idistrun::tunnel
