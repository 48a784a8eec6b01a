#include "launcher/agent/front_input.hpp"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

namespace idistrun::agent {
namespace {

// srun gives its stdin to every task. With ssh, the slots tell which node has the rank.
bool may_read(const job::FrontSpec& spec, int node, int first_rank) {
  const auto rank = spec.first.output.stdin_rank;
  if (!rank || spec.nodes.empty() || rank == job::OutputSpec::all_ranks) return rank.has_value();
  const auto slots = spec.nodes[node].host.slots;
  return slots ? *rank >= first_rank && *rank < first_rank + *slots : node == 0 || *rank > 0;
}

}  // namespace

FrontInput::FrontInput(const boost::asio::any_io_executor& executor, const job::FrontSpec& spec, Send send)
    : send_(std::move(send)), pipe_(executor) {
  for (int node = 0, first_rank = 0; node < spec.node_count; ++node) {
    if (may_read(spec, node, first_rank)) {
      taken_[node] = 0;
      carriers_.insert(spec.nodes.empty() ? 0 : node);
    }
    if (!spec.nodes.empty()) first_rank += spec.nodes[node].host.slots.value_or(0);
  }
  if (taken_.empty()) return;
  process::Pipe pipe = process::open_pipe();
  pipe_.assign(pipe.read_end.release());
  pipe_.non_blocking(true);
  std::vector<process::Descriptor> ends;
  ends.push_back(std::move(pipe.write_end));
  copier_ = std::make_unique<process::FanOut>(std::move(ends));
  read();
}

void FrontInput::took(int node) {
  if (taken_.contains(node)) taken_[node] += placement::input_window / 2;
  read();
}

void FrontInput::forget(int node) {
  taken_.erase(node);
  read();
}

void FrontInput::stop() { copier_.reset(); }

void FrontInput::read() {
  if (taken_.empty() || !pipe_.is_open() || reading_) return;
  const std::size_t room = std::ranges::min(std::views::values(taken_)) + placement::input_window - sent_;
  if (room == 0) return;
  reading_ = true;
  pipe_.async_wait(boost::asio::posix::stream_descriptor::wait_read, [this, room](boost::system::error_code error) {
    reading_ = false;
    std::array<char, 65536> buffer;
    const std::size_t size = pipe_.read_some(boost::asio::buffer(buffer, room), error);
    if (error != boost::asio::error::would_block) {
      sent_ += size;
      for (const int carrier : carriers_) send_(carrier, {placement::Frame::Kind::input, {buffer.data(), size}});
      if (error) pipe_.close();
    }
    read();
  });
}

}  // namespace idistrun::agent
