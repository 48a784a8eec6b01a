#include "launcher/input/worker_input.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <utility>

namespace idistrun::input {
namespace {

using boost::asio::posix::stream_descriptor;

constexpr std::chrono::milliseconds enlarged_pipe_pause{5};

}  // namespace

WorkerInput::WorkerInput(const boost::asio::any_io_executor& executor, const job::JobSpec& spec,
                         events::Journal& journal)
    : executor_(executor),
      spec_(spec),
      journal_(journal),
      own_stdin_(executor, [this](int /*process*/, const control::Input& input) { add(input); }),
      look_again_(executor, [this] { feed_all(); }) {}

process::Descriptor WorkerInput::open() {
  if (!spec_.control && spec_.output.stdin_rank != job::OutputSpec::all_ranks) return {};
  process::Pipe pipe = process::open_pipe();
  fcntl(pipe.write_end.get(), F_SETPIPE_SZ, PIPE_BUF);
  process::set_non_blocking(pipe.write_end.get());
  readers_.push_back(std::make_shared<Reader>(Reader{{executor_, pipe.write_end.release()}}));
  return std::move(pipe.read_end);
}

void WorkerInput::start(const job::RankAssignment& assignment) {
  if (readers_.empty()) return;
  const bool spans_nodes = spec_.control && spec_.output.stdin_rank == job::OutputSpec::all_ranks;
  bytes_.clear();
  first_ = 0;
  has_ended_ = false;
  reported_ = {assignment.generation, spans_nodes ? assignment.node_count : 1};
  report();
}

void WorkerInput::stop() {
  for (const auto& reader : readers_) {
    if (!reader->pipe.is_open()) continue;
    count_read(*reader);
    reader->pipe.close();
  }
  report();
  readers_.clear();
  reported_.reset();
}

void WorkerInput::add(const control::Input& input) {
  // srun brings all input to every node.
  if (!reported_ || input.generation != reported_->generation || !reported_->slowest) return;
  bytes_.erase(0, *reported_->slowest - std::exchange(first_, *reported_->slowest));
  bytes_ += input.bytes;
  has_ended_ = input.bytes.empty();
  feed_all();
}

void WorkerInput::count_read(Reader& reader) {
  int unread = 0;
  ioctl(reader.pipe.native_handle(), FIONREAD, &unread);
  reader.read = reader.written - std::min<std::uint64_t>(unread, reader.written - reader.read);
}

void WorkerInput::feed_all() {
  for (const auto& reader : readers_) feed_when_writable(reader);
}

void WorkerInput::feed_when_writable(const std::shared_ptr<Reader>& reader) {
  if (!reader->pipe.is_open() || std::exchange(reader->is_waiting, true)) return;
  reader->pipe.async_wait(stream_descriptor::wait_write, [this, reader](boost::system::error_code /*error*/) {
    reader->is_waiting = false;
    if (reader->pipe.is_open()) feed(reader);
  });
}

void WorkerInput::feed(const std::shared_ptr<Reader>& reader) {
  pollfd state{reader->pipe.native_handle(), POLLOUT, 0};
  poll(&state, 1, 0);
  count_read(*reader);
  const bool has_read_all = reader->read == received();
  if ((state.revents & POLLERR) != 0 || (has_read_all && has_ended_)) reader->pipe.close();
  if (has_read_all || !reader->pipe.is_open()) return report();

  const std::string_view rest = std::string_view(bytes_).substr(reader->written - first_);
  // Its reader has enlarged the pipe, which now gives no sign when it is empty.
  if (rest.empty() && state.revents != 0) return look_again_.set(net::Alarm::Time::clock::now() + enlarged_pipe_pause);
  reader->written += std::max<ssize_t>(0, write(state.fd, rest.data(), rest.size()));
  feed_when_writable(reader);
}

void WorkerInput::report() {
  if (!reported_) return;
  control::InputProgress progress{reported_->generation, reported_->nodes};
  for (const auto& reader : readers_) {
    progress.furthest = std::max(progress.furthest, reader->read);
    if (reader->pipe.is_open()) progress.slowest = std::min(progress.slowest.value_or(reader->read), reader->read);
  }
  if (std::exchange(*reported_, progress) == progress) return;
  if (!spec_.control) return own_stdin_.hear(0, 0, progress);
  journal_.upstream().send(control::NodeReport::Kind::input_progress, control::encode(progress));
}

}  // namespace idistrun::input
