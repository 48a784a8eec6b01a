#include "launcher/monitor/health_port.hpp"

#include <fmt/format.h>

#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <utility>

#include "rendezvous/net/listener.hpp"

namespace idistrun::monitor {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

constexpr std::size_t callers_limit = 32;
constexpr std::size_t request_limit = 8192;
constexpr std::chrono::seconds request_timeout{10};
constexpr std::chrono::milliseconds accept_pause{100};

error_code listen_on(tcp::acceptor& acceptor, const job::HealthPortSpec& where) {
  const auto port = static_cast<asio::ip::port_type>(where.port);
  if (where.address.empty()) {
    const error_code error = net::listen_at(acceptor, tcp::endpoint(tcp::v6(), port));
    return error && error != asio::error::address_in_use ? net::listen_at(acceptor, tcp::endpoint(tcp::v4(), port))
                                                         : error;
  }
  error_code error;
  const auto address = asio::ip::make_address(where.address, error);
  return error ? error : net::listen_at(acceptor, tcp::endpoint(address, port));
}

}  // namespace

struct HealthPort::Caller {
  explicit Caller(tcp::socket accepted)
      : socket(std::move(accepted)), timeout(socket.get_executor(), request_timeout) {}

  static void drop(const std::weak_ptr<Caller>& weak) {
    error_code ignored;
    if (const auto caller = weak.lock()) caller->socket.close(ignored);
  }

  tcp::socket socket;
  asio::steady_timer timeout;
  boost::beast::flat_buffer buffer{request_limit};
  http::request_parser<http::empty_body> parser;
  http::response<http::string_body> response;
};

HealthPort::HealthPort(const asio::any_io_executor& executor, const job::JobSpec& spec, events::Journal& journal,
                       ReadHeartbeats heartbeats)
    : spec_(spec),
      journal_(journal),
      heartbeats_(std::move(heartbeats)),
      acceptor_(executor),
      retry_alarm_(executor, [this] { accept(); }) {
  if (!spec.health_port) return;
  journal.observe([this](const events::JobEvent& event) {
    metrics_.take(event, std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count());
  });
}

void HealthPort::open() {
  if (!spec_.health_port) return;
  const error_code error = listen_on(acceptor_, *spec_.health_port);
  if (!error) return accept();
  close();
  journal_.warn(fmt::format("going on without probes and metrics: cannot listen on port {}: {}; choose another with {}",
                            spec_.health_port->port, error.message(), spec_.health_port->origin));
}

void HealthPort::close() {
  error_code ignored;
  acceptor_.close(ignored);
  for (const auto& caller : std::exchange(callers_, {})) Caller::drop(caller);
}

void HealthPort::accept() {
  if (!acceptor_.is_open()) return;
  acceptor_.async_accept([this](error_code error, tcp::socket socket) {
    // Such as for the lack of descriptors, which trying again at once would not end.
    if (error) return retry_alarm_.set(std::chrono::steady_clock::now() + accept_pause);
    serve(std::move(socket));
    accept();
  });
}

void HealthPort::serve(tcp::socket socket) {
  callers_.remove_if([](const auto& caller) { return caller.expired(); });
  // The oldest gives way, so that idle connections cannot keep a probe out.
  if (callers_.size() == callers_limit) {
    Caller::drop(callers_.front());
    callers_.pop_front();
  }
  const auto caller = std::make_shared<Caller>(std::move(socket));
  callers_.push_back(caller);
  caller->timeout.async_wait([weak = std::weak_ptr(caller)](error_code /*error*/) { Caller::drop(weak); });
  http::async_read_header(caller->socket, caller->buffer, caller->parser,
                          [this, caller](error_code error, std::size_t /*size*/) {
                            if (!error) answer(caller);
                          });
}

void HealthPort::answer(const std::shared_ptr<Caller>& caller) {
  const auto& request = caller->parser.get();
  auto& response = caller->response;
  const std::string_view target = request.target(), path = target.substr(0, target.find('?'));
  const auto say = [&](http::status status, std::string body) {
    response.result(status);
    response.body() = std::move(body);
  };
  response.set(http::field::content_type, "text/plain; charset=utf-8");
  if (request.method() != http::verb::get && request.method() != http::verb::head) {
    response.set(http::field::allow, "GET, HEAD");
    say(http::status::method_not_allowed, "only GET and HEAD are served\n");
  } else if (path == "/metrics") {
    response.set(http::field::content_type, "text/plain; version=0.0.4; charset=utf-8");
    say(http::status::ok, metrics_.text(heartbeats_()));
  } else if (path == "/readyz" && !metrics_.has_workers()) {
    say(http::status::service_unavailable, "this node has no workers now\n");
  } else if (path == "/" || path == "/health" || path == "/healthz" || path == "/livez" || path == "/readyz") {
    say(http::status::ok, "ok\n");
  } else {
    say(http::status::not_found, "no such page; try /healthz, /readyz or /metrics\n");
  }
  response.keep_alive(false);
  response.prepare_payload();
  if (request.method() == http::verb::head) response.body().clear();
  http::async_write(caller->socket, response, [caller](error_code /*error*/, std::size_t /*size*/) {});
}

}  // namespace idistrun::monitor
