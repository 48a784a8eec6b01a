// Shorthands for this folder's coroutines. For source files only.
#pragma once

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <exception>

namespace idistrun::net {

namespace asio = boost::asio;
using boost::system::error_code;

// An exception that leaves the coroutine leaves the event loop too, and is never lost.
inline void spawn(const asio::any_io_executor& executor, asio::awaitable<void> coroutine) {
  asio::co_spawn(executor, std::move(coroutine), [](const std::exception_ptr& thrown) {
    if (thrown) std::rethrow_exception(thrown);
  });
}

inline auto into(error_code& error) { return asio::redirect_error(asio::use_awaitable, error); }

inline asio::awaitable<void> pause(std::chrono::steady_clock::duration duration) {
  asio::steady_timer timer(co_await asio::this_coro::executor, duration);
  co_await timer.async_wait(asio::use_awaitable);
}

}  // namespace idistrun::net
