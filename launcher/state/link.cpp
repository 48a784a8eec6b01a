#include "launcher/state/link.hpp"

#include <boost/asio/connect.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <boost/endian/conversion.hpp>
#include <nlohmann/json.hpp>

#include "rendezvous/protocol/json.hpp"
#include "runtime/base/bytes.hpp"

namespace idistrun::state {

namespace asio = boost::asio;

Task<> Link::connect(Address address, std::string token) {
  asio::ip::tcp::resolver resolver(socket_.get_executor());
  boost::system::error_code is_a_name;
  const asio::ip::tcp::endpoint numeric(asio::ip::make_address(address.host, is_a_name), address.port);
  if (is_a_name) {
    const auto found = co_await resolver.async_resolve(address.host, std::to_string(address.port), asio::use_awaitable);
    co_await asio::async_connect(socket_, found, asio::use_awaitable);
  } else {
    co_await socket_.async_connect(numeric, asio::use_awaitable);
  }
  if (is_closed_) close();
  send(Greeting{std::move(token)});
}

Task<Message> Link::receive(std::size_t limit) {
  std::uint32_t size = 0;
  co_await asio::async_read(socket_, asio::buffer(&size, sizeof size), asio::use_awaitable);
  if (boost::endian::big_to_native(size) > limit) throw std::runtime_error("it sent too large a message");
  std::string text(boost::endian::big_to_native(size), '\0');
  co_await asio::async_read(socket_, asio::buffer(text), asio::use_awaitable);
  // It had arrived when the link was closed.
  if (is_closed_) throw std::runtime_error("the generation is over");
  Message message;
  membership::wire::read(nlohmann::json::parse(text), message);
  co_return message;
}

Task<> Link::receive_part(Part part) {
  std::string piece;
  for (std::int64_t offset = 0; offset < part.size; offset += std::ssize(piece)) {
    piece.resize(std::min(piece_size, part.size - offset));
    co_await asio::async_read(socket_, asio::buffer(piece), asio::use_awaitable);
    if (is_closed_) throw std::runtime_error("the generation is over");
    if (part.buffer && pwrite(part.buffer->descriptor(), piece.data(), piece.size(), offset) != std::ssize(piece))
      throw std::system_error(ENOMEM, std::generic_category());
  }
}

void Link::send(const Message& message, Part part) {
  const std::string text = membership::wire::json_text(membership::wire::write(message));
  queue_.emplace_back(idist::bytes_of(boost::endian::native_to_big<std::uint32_t>(text.size())) + text,
                      std::move(part));
  if (queue_.size() == 1) net::spawn(socket_.get_executor(), write_queue(shared_from_this()));
}

Task<> Link::write_queue(std::shared_ptr<Link> /*alive*/) {
  try {
    socket_.set_option(asio::ip::tcp::no_delay(true));
    for (std::string piece; !queue_.empty(); queue_.pop_front()) {
      const auto& [head, part] = queue_.front();
      co_await asio::async_write(socket_, asio::buffer(head), asio::use_awaitable);
      for (std::int64_t offset = 0; offset < part.size; offset += std::ssize(piece)) {
        read_piece(part, offset, piece);
        co_await asio::async_write(socket_, asio::buffer(piece), asio::use_awaitable);
      }
    }
  } catch (const std::exception&) {
    queue_.clear();
    close();
  }
}

void Link::close() {
  is_closed_ = true;
  boost::system::error_code ignored;
  socket_.close(ignored);
}

}  // namespace idistrun::state
