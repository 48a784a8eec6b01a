#include "launcher/agent/front_input.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

namespace idistrun::agent {
namespace {

// srun gives its stdin to every task. With ssh, the slots tell which node has the rank.
bool may_read(const job::FrontSpec& spec, int node, int first_rank) {
  const int rank = *spec.first.output.stdin_rank;
  if (spec.uses_srun() || rank == job::OutputSpec::all_ranks) return true;
  const auto slots = spec.nodes[node].host.slots;
  return slots ? rank >= first_rank && rank < first_rank + *slots : node == 0 || rank > 0;
}

}  // namespace

FrontInput::FrontInput(const boost::asio::any_io_executor& executor, const job::FrontSpec& spec, Send send)
    : spec_(spec), send_(std::move(send)), pipe_(executor) {
  if (!spec.first.output.stdin_rank || spec.first.rendezvous.is_elastic) return;
  for (int node = 0, first_rank = 0; node < spec.node_count; ++node) {
    if (may_read(spec, node, first_rank)) readers_[node] = spec.uses_srun() ? 0 : node;
    if (!spec.uses_srun()) first_rank += spec.nodes[node].host.slots.value_or(0);
  }
  read();
}

void FrontInput::follow(int node, int carrier) {
  if (spec_.first.output.stdin_rank != job::OutputSpec::all_ranks) readers_.clear();
  readers_[node] = carrier;
  send_(carrier, {placement::Frame::Kind::reader, std::to_string(node)});
  if (has_ended_) send_(carrier, {placement::Frame::Kind::input});
  read();
}

void FrontInput::took(int node) {
  ahead_[node] -= std::min(ahead_[node], placement::input_window / 2);
  read();
}

void FrontInput::forget(int carrier) {
  std::erase_if(readers_, [&](const auto& reader) { return reader.second == carrier; });
  read();
}

void FrontInput::stop() {
  has_ended_ = true;
  copier_.reset();
}

std::size_t FrontInput::room() {
  std::size_t most = readers_.empty() ? placement::input_window : 0;
  for (const auto& [node, _] : readers_) most = std::max(most, ahead_[node]);
  return placement::input_window - most;
}

void FrontInput::read() {
  if (has_ended_ || reading_ || room() == 0) return;
  if (!copier_) {
    process::Pipe pipe = process::open_pipe();
    pipe_.assign(pipe.read_end.release());
    pipe_.non_blocking(true);
    std::vector<process::Descriptor> ends;
    ends.push_back(std::move(pipe.write_end));
    copier_ = std::make_unique<process::FanOut>(std::move(ends));
  }
  reading_ = true;
  pipe_.async_wait(boost::asio::posix::stream_descriptor::wait_read, [this](boost::system::error_code error) {
    reading_ = false;
    if (room() == 0) return;
    std::array<char, 65536> buffer;
    const std::size_t size = pipe_.read_some(boost::asio::buffer(buffer, room()), error);
    if (error != boost::asio::error::would_block) {
      std::set<int> carriers;
      for (const auto& [node, carrier] : readers_) {
        ahead_[node] += size;
        if (carriers.insert(carrier).second) send_(carrier, {placement::Frame::Kind::input, {buffer.data(), size}});
      }
      has_ended_ = has_ended_ || error;
    }
    read();
  });
}

}  // namespace idistrun::agent
