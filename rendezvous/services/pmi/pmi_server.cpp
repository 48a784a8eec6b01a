#include "rendezvous/services/pmi/pmi_server.hpp"

#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <boost/asio/write.hpp>
#include <cerrno>
#include <numeric>
#include <system_error>
#include <utility>

namespace idistrun::services {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using Kind = PmiRequest::Kind;

std::string key_in(int world, std::string_view name) { return fmt::format("pmi/{}/{}", world, name); }

}  // namespace

PmiServer::PmiServer(const asio::any_io_executor& executor, Settings settings)
    : settings_(std::move(settings)), port_(executor), accept_again_(executor) {
  const auto& sizes = settings_.node_sizes;
  const int first = std::accumulate(sizes.begin(), sizes.begin() + settings_.node_rank, 0);
  for (int rank = first; rank < first + node_size(); ++rank) ranks_.emplace(rank, Rank());
}

void PmiServer::add(int rank, int descriptor) {
  lines_.push_back(std::make_shared<Connection>(Connection{{port_.get_executor(), {AF_UNIX, 0}, descriptor}}));
  lines_.back()->socket.non_blocking(true);
  join(lines_.back(), rank);
}

int PmiServer::listen() {
  const int number = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (number < 0) throw std::system_error(errno, std::generic_category(), "socket");
  port_.assign(tcp::v4(), number);
  error_code error;
  port_.bind({asio::ip::address_v4::loopback(), 0}, error);
  if (!error) port_.listen(tcp::acceptor::max_listen_connections, error);
  if (error) throw std::system_error(error.value(), std::generic_category(), "listen");
  return port_.local_endpoint().port();
}

void PmiServer::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  for (const ConnectionPointer& line : std::list(lines_)) serve(line);
  accept();
}

void PmiServer::accept() {
  if (!port_.is_open()) return;
  port_.async_wait(tcp::acceptor::wait_read, [this, self = shared_from_this()](error_code /*error*/) {
    if (!port_.is_open()) return;
    const int number = accept4(port_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC);
    if (number < 0 && errno != EAGAIN) {
      accept_again_.expires_after(std::chrono::seconds(1));
      return accept_again_.async_wait([self](error_code /*error*/) { self->accept(); });
    }
    accept();
    if (number < 0) return;
    tcp::socket caller(port_.get_executor(), tcp::v4(), number);
    if (lines_.size() >= pmi_lines_per_worker * ranks_.size() || !settings_.admits(caller)) return;
    const auto line = lines_.emplace_back(std::make_shared<Connection>(Connection{std::move(caller)}));
    line->socket.non_blocking(true);
    serve(line);
  });
}

void PmiServer::join(const ConnectionPointer& line, int rank) {
  line->rank = rank;
  line->world = ranks_.at(rank).worlds++;
  line->is_helper = ranks_.at(rank).fate.under_way;
  worlds_.try_emplace(line->world, World{{settings_.node_sizes}}).first->second.lines.push_back(line);
}

// A world's store is closed when the world ends, so its handlers always find that world.
void PmiServer::begin(int number) {
  World& world = worlds_.at(number);
  if (std::exchange(world.has_begun, true)) return;
  if (settings_.connect) {
    world.store = settings_.connect();
    if (settings_.node_rank == 0)
      world.store->set(key_in(number, "name"), settings_.random_name + std::to_string(number));
    world.store->barrier(key_in(number, "named"), static_cast<int>(settings_.node_sizes.size()),
                         [this, &world, number] {
                           world.store->get(key_in(number, "name"), [this, &world](const std::string& name) {
                             world.facts.name = name;
                             for (const ConnectionPointer& line : std::vector(world.lines)) {
                               if (line->has_spoken) serve(line);
                             }
                           });
                         });
  }
  handlers_.began();
}

std::optional<int> PmiServer::waiting_rank() const {
  for (const auto& [_, world] : worlds_) {
    if (world.barriers > 0 || (!world.facts.name.empty() && world.at_barrier == 0)) continue;
    for (const ConnectionPointer& line : world.lines) {
      if (line->has_spoken && line->socket.is_open()) return line->rank;
    }
  }
  return std::nullopt;
}

PmiServer::Fate PmiServer::fate_of(int rank) {
  for (const ConnectionPointer& line : lines_) {
    if (line->rank == rank && receive(*line)) take_request(*line);
  }
  return ranks_.at(rank).fate;
}

void PmiServer::hang_up(const ConnectionPointer& line) {
  error_code ignored;
  line->socket.close(ignored);
  if (lines_.remove(line) == 0 || line->rank < 0) return;
  World& world = worlds_.at(line->world);
  if (++world.hung_up < node_size()) return;
  end(world);
  worlds_.erase(line->world);
}

void PmiServer::end(World& world) const {
  if (world.store) world.store->close();
  if (world.facts.name.empty()) return;
  for (const std::string& path : mpich_segments(world.facts.name, settings_.node_rank)) unlink(path.c_str());
}

void PmiServer::close() {
  error_code ignored;
  port_.close(ignored);
  for (const ConnectionPointer& line : std::exchange(lines_, {})) line->socket.close(ignored);
  for (auto& [_, world] : std::exchange(worlds_, {})) end(world);
}

void PmiServer::serve(const ConnectionPointer& line) {
  if (!receive(*line)) {
    if (!line->socket.is_open()) return hang_up(line);
    return line->socket.async_wait(asio::socket_base::wait_read,
                                   [self = shared_from_this(), line](error_code /*error*/) { self->serve(line); });
  }
  if (line->rank >= 0) {
    line->has_spoken = true;
    if (worlds_.at(line->world).facts.name.empty()) return begin(line->world);
  }
  answer(line, take_request(*line));
}

// Whether a whole request is there. Closes the socket at its end.
bool PmiServer::receive(Connection& line) {
  while (line.socket.is_open() && line.input.find('\n') == std::string::npos) {
    std::array<char, 2048> buffer;
    error_code error;
    line.input.append(buffer.data(), line.socket.read_some(asio::buffer(buffer), error));
    if (error == asio::error::would_block) return false;
    if (error || line.input.size() > pmi_line_limit) line.socket.close(error);
  }
  return line.socket.is_open();
}

PmiRequest PmiServer::take_request(Connection& line) {
  const std::size_t end = line.input.find('\n');
  const std::string text = line.input.substr(0, end);
  line.input.erase(0, end + 1);
  if (line.rank < 0) {
    const PmiRequest request = read_pmi(text, {});
    return request.kind == Kind::greeting && ranks_.contains(request.rank) ? request : PmiRequest{Kind::junk};
  }
  PmiRequest request = read_pmi(text, worlds_.at(line.world).facts);
  Fate& fate = ranks_.at(line.rank).fate;
  if (request.kind == Kind::greeting) request.kind = Kind::junk;
  if (request.kind == Kind::init && !line.is_helper) fate.under_way = true;
  if (request.kind == Kind::finalize && !line.is_helper) fate.under_way = false;
  if (request.kind == Kind::abort && !fate.abort_code) fate.abort_code = request.code;
  return request;
}

void PmiServer::answer(const ConnectionPointer& line, PmiRequest request) {
  const std::string key = key_in(line->world, "key/" + request.key);
  switch (request.kind) {
    case Kind::junk:
      return hang_up(line);
    case Kind::greeting:
      join(line, request.rank);
      return reply(line, pmi_greeting_reply(request.rank, worlds_.at(line->world).facts));
    case Kind::abort:
      return handlers_.aborted(line->rank);
    case Kind::barrier:
      return enter_barrier(line->world);
    case Kind::get:
      return worlds_.at(line->world).store->get(key, [this, line](const std::string& stored) {
        const std::string value = stored.substr(stored.empty() ? 0 : 1);
        reply(line, pmi_get_reply(stored.empty() ? nullptr : &value));
      });
    case Kind::put:
      worlds_.at(line->world).store->set(key, "=" + request.value);  // so that an empty value differs from none
      break;
    case Kind::init:
    case Kind::finalize:
    case Kind::other:
      break;
  }
  reply(line, std::move(request.reply));
}

void PmiServer::reply(const ConnectionPointer& line, std::string text) {
  line->output = std::move(text);
  asio::async_write(line->socket, asio::buffer(line->output),
                    [self = shared_from_this(), line](error_code error, std::size_t /*size*/) {
                      error ? self->hang_up(line) : self->serve(line);
                    });
}

// This node's puts are ahead of it on the same connection, so all nodes' are in the store when it opens.
void PmiServer::enter_barrier(int number) {
  World& world = worlds_.at(number);
  if (++world.at_barrier < node_size()) return;
  const std::string key = key_in(number, fmt::format("barrier/{}", world.barriers));
  world.store->barrier(key, static_cast<int>(settings_.node_sizes.size()), [this, &world] {
    world.at_barrier = 0;
    ++world.barriers;
    for (const ConnectionPointer& line : world.lines) reply(line, std::string(pmi_barrier_reply));
  });
}

}  // namespace idistrun::services
