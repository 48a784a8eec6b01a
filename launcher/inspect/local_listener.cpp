#include "launcher/inspect/local_listener.hpp"

#include <unistd.h>

#include <boost/asio/write.hpp>
#include <utility>

#include "launcher/process/descriptor.hpp"
#include "runtime/base/progress_page.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idistrun::inspect {

LocalListener::LocalListener(const boost::asio::any_io_executor& executor, std::size_t callers_limit,
                             std::function<void(const Caller&, pid_t)> greet)
    : callers_limit_(callers_limit),
      greet_(std::move(greet)),
      acceptor_(executor),
      accept_again_(executor, [this] { accept(); }) {}

void LocalListener::open() {
  const int listener = idist::unix_socket::listen(idist::progress::agent_address(getpid())).release();
  acceptor_.assign({}, process::Descriptor(listener, "listen").release());
  accept();
}

void LocalListener::accept() {
  using Socket = Caller::element_type;
  acceptor_.async_wait(Socket::wait_read, [this](boost::system::error_code /*error*/) {
    if (!acceptor_.is_open()) return;
    const int number = accept4(acceptor_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (number < 0 && errno != EAGAIN)
      return accept_again_.set(net::Alarm::Time::clock::now() + std::chrono::seconds(1));
    accept();
    if (number < 0) return;
    const auto caller = std::make_shared<Socket>(acceptor_.get_executor(), Socket::protocol_type(), number);
    const auto pid = idist::unix_socket::own_peer(number);
    if (!pid) return;
    std::erase_if(callers_, [](const auto& each) { return each.expired(); });
    if (callers_.size() >= callers_limit_) {
      callers_.front().lock()->close();
      callers_.pop_front();
    }
    callers_.push_back(caller);
    caller->async_wait(Socket::wait_read, [this, caller, pid](boost::system::error_code /*error*/) {
      if (caller->is_open()) greet_(caller, *pid);
    });
  });
}

void send_answer(const Caller& caller, std::string text) {
  const auto held = std::make_shared<std::string>(std::move(text));
  boost::asio::async_write(*caller, boost::asio::buffer(*held), [caller, held](auto /*error*/, auto /*size*/) {});
}

}  // namespace idistrun::inspect
