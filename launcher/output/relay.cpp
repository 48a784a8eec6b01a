#include "launcher/output/relay.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <utility>

namespace idistrun::output {
namespace {

std::string time_stamp() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 64> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%a %b %e %H:%M:%S %Y", localtime_r(&now, &parts))};
}

}  // namespace

WindowSize Relay::Plan::window_size() const {
  return beside_tag(console->window_size(), display_width(stamps_time ? time_stamp() + prefix : prefix));
}

Relay::Relay(const boost::asio::any_io_executor& executor, OutputSinks& sinks, process::Descriptor pipe, Plan plan)
    : sinks_(sinks),
      pipe_(executor, pipe.release()),
      plan_(std::move(plan)),
      prefixer_(plan_.prefix),
      filter_(plan_.filters, plan_.prefix) {
  process::set_non_blocking(pipe_.native_handle());
  if (plan_.file) sinks_.files().write(plan_.file, {});
  if (plan_.copy) sinks_.files().write(plan_.copy, {});
  if (plan_.console) source_ = plan_.console->open(plan_.prompts);
  if (plan_.console && plan_.console->is_terminal()) match_window_size();
}

void Relay::start() {
  waits_for_room_ = false;
  if (!pipe_.is_open()) return;
  pipe_.async_wait(boost::asio::posix::stream_descriptor::wait_read,
                   [self = shared_from_this()](boost::system::error_code /*error*/) {
                     if (!self->pipe_.is_open() || self->is_held_) return;
                     if (!self->has_room()) {
                       self->waits_for_room_ = true;
                       self->sinks_.wait_for_room([weak = self->weak_from_this()] {
                         if (const auto relay = weak.lock(); relay && relay->waits_for_room_) relay->start();
                       });
                       return;
                     }
                     self->read_turn();
                     self->start();
                   });
}

// A terminal gives 4 KiB at a time, which may end amid a redraw. If other ranks' backlogs came before the rest of it,
// they could scroll the bars out of reach.
void Relay::read_turn() {
  constexpr int reads_of_terminal = 16;
  int left = plan_.console && plan_.console->is_terminal() ? reads_of_terminal : 1;
  while (read_once() && --left > 0 && !is_held_ && has_room()) {
  }
}

bool Relay::has_room() {
  return !(plan_.console && sinks_.is_full(plan_.console->writer(), is_ending_)) &&
         !((plan_.file || plan_.copy) && sinks_.is_full(sinks_.files(), is_ending_));
}

void Relay::drain() {
  is_ending_ = true;
  if (waits_for_room_) start();
  // Enough for the largest pipe, yet bounded against a child that writes without end.
  constexpr int most_reads = 32;
  for (int reads = 0; reads < most_reads && read_once(); ++reads) {
  }
}

void Relay::close() {
  if (!pipe_.is_open()) return;
  pipe_.close();
  if (source_) plan_.console->close(*source_);
  if (plan_.filtered_file) write_filtered(filter_.finish());
  for (auto* file : {&plan_.file, &plan_.copy, &plan_.filtered_file}) {
    if (*file) sinks_.files().write(std::exchange(*file, nullptr), {});
  }
  if (closed_) closed_();
}

void Relay::hold() {
  drain();
  is_held_ = true;
  if (source_ && is_open()) plan_.console->close(*std::exchange(source_, plan_.console->open(false)));
}

void Relay::resume(std::function<void()> closed) {
  is_held_ = false;
  closed_ = std::move(closed);
  start();
}

void Relay::insert(std::string_view text) {
  if (!is_open() || !has_room()) return;
  read_once();
  if (is_open()) pass_on(text);
}

void Relay::match_window_size() {
  if (!pipe_.is_open() || !plan_.console) return;
  const WindowSize size = plan_.window_size();
  process::set_window_size(pipe_.native_handle(), size.rows, size.columns);
}

bool Relay::is_full() {
  constexpr int terminal_buffer = 4096;
  int held = 0;
  if (!waits_for_room_ || !pipe_.is_open() || ioctl(pipe_.native_handle(), FIONREAD, &held) != 0) return false;
  // A pipe fills page by page, and can be full with half of each in use.
  return held >= std::max(fcntl(pipe_.native_handle(), F_GETPIPE_SZ), terminal_buffer) / 2;
}

bool Relay::read_once() {
  if (!pipe_.is_open()) return false;
  std::array<char, 65536> buffer;
  const ssize_t size = read(pipe_.native_handle(), buffer.data(), buffer.size());
  if (size > 0) {
    const std::string_view bytes(buffer.data(), size);
    plan_.intercept ? pass_on(plan_.intercept(bytes)) : pass_on(bytes);
  }
  // A terminal's end is EIO.
  if (size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR)) close();
  return size > 0;
}

void Relay::pass_on(std::string_view bytes) {
  if (bytes.empty()) return;
  tail_.add(bytes);
  last_output_ = std::chrono::steady_clock::now();
  if (plan_.file) sinks_.files().write(plan_.file, bytes);
  if (plan_.filtered_file) write_filtered(filter_.add(bytes));
  if (plan_.stamps_time) prefixer_.change(time_stamp() + plan_.prefix);
  std::string scratch;
  const std::string_view shown = prefixer_.apply(bytes, scratch);
  if (plan_.copy) sinks_.files().write(plan_.copy, shown);
  if (!source_) return;
  plan_.console->is_terminal() ? plan_.console->add(*source_, bytes, prefixer_.prefix())
                               : plan_.console->add(*source_, shown);
}

void Relay::write_filtered(const std::string& lines) {
  if (!lines.empty()) sinks_.files().write(plan_.filtered_file, lines);
}

}  // namespace idistrun::output
