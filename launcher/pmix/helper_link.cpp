#include "launcher/pmix/helper_link.hpp"

#include <fmt/format.h>
#include <sys/socket.h>

#include <array>

#include "launcher/cli/text.hpp"
#include "launcher/process/spawn.hpp"

namespace idistrun::pmix {

namespace asio = boost::asio;
using boost::system::error_code;

HelperLink::HelperLink(const asio::any_io_executor& executor, const Layout& layout, const Installation& installation)
    : channel_(executor) {
  process::Pipe ends = process::open_socket_pair(SOCK_STREAM), output = process::open_pipe();
  process::set_non_blocking(output.read_end.get());
  process::set_non_blocking(output.write_end.get());
  const process::Descriptor input = process::open_null();
  // The path of our own file may be gone, as that of a copy sent over ssh is.
  process::Command command{.executable = "/proc/self/exe",
                           .arguments = helper_arguments(layout, installation.libraries),
                           .input = input.get(),
                           .output = output.write_end.get(),
                           .error = output.write_end.get(),
                           .fourth = ends.write_end.get()};
  command.arguments.insert(command.arguments.begin(), {"idistrun", std::string(helper_flag)});
  for (const auto& [name, value] : installation.environment) {
    command.environment.push_back(fmt::format("{}={}", name, value));
  }
  getrlimit(RLIMIT_NOFILE, &command.open_files);
  process::spawn(command);
  output_ = std::move(output.read_end);
  channel_.assign({}, ends.read_end.release());
  channel_.non_blocking(true);
}

void HelperLink::listen(Handlers handlers) {
  handlers_ = std::move(handlers);
  await_messages();
}

void HelperLink::await_messages() {
  if (!channel_.is_open()) return;
  channel_.async_wait(asio::socket_base::wait_read, [self = shared_from_this()](error_code /*error*/) {
    self->catch_up();
    self->await_messages();
  });
}

void HelperLink::catch_up() {
  while (channel_.is_open()) {
    if (const auto message = take_message(inbox_)) {
      handlers_.heard(*message);
      continue;
    }
    std::array<char, 16384> buffer;
    error_code error;
    inbox_.append(buffer.data(), channel_.read_some(asio::buffer(buffer), error));
    if (error == asio::error::would_block) return;
    if (!error) continue;
    close();
    handlers_.ended();
  }
}

void HelperLink::send(const Message& message) {
  const bool is_writing = !outbox_.empty();
  outbox_ += encode(message);
  if (!is_writing) write();
}

void HelperLink::write() {
  error_code error;
  while (!outbox_.empty() && !error) outbox_.erase(0, channel_.write_some(asio::buffer(outbox_), error));
  if (error != asio::error::would_block) return;
  channel_.async_wait(asio::socket_base::wait_write, [self = shared_from_this()](error_code) { self->write(); });
}

std::string HelperLink::last_words() const {
  std::string printed(65536, '\0');
  printed.resize(std::max<ssize_t>(0, read(output_.get(), printed.data(), printed.size())));
  std::vector<std::string> lines = cli::split(printed, '\n');
  // libpmix draws rules around what it says.
  std::erase_if(lines, [](const std::string& line) { return line.find_first_not_of("- ") == std::string::npos; });
  return lines.empty() ? "" : lines.back();
}

void HelperLink::close() {
  error_code ignored;
  channel_.close(ignored);
}

}  // namespace idistrun::pmix
