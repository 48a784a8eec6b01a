#include "launcher/agent/master_name.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "rendezvous/net/address.hpp"

namespace idistrun::agent {

MasterName::MasterName(const boost::asio::any_io_executor& executor, std::string address, bool listens_everywhere)
    : address_(std::move(address)), listens_everywhere_(listens_everywhere), resolver_(executor), timeout_(executor) {}

void MasterName::choose(std::vector<std::string> names, Done done) {
  names_ = std::move(names);
  done_ = std::move(done);
  timeout_.expires_after(std::chrono::seconds(3));
  timeout_.async_wait([self = shared_from_this()](boost::system::error_code /*error*/) { self->finish({}); });
  try_next();
}

void MasterName::try_next() {
  if (names_.empty()) return finish({});
  boost::system::error_code is_name;
  const auto literal = boost::asio::ip::make_address(names_.front(), is_name);
  if (!is_name) return weigh({net::without_localhost(literal.to_string())});
  resolver_.async_resolve(names_.front(), "0", boost::asio::ip::tcp::resolver::numeric_service,
                          [self = shared_from_this()](boost::system::error_code /*error*/, const auto& results) {
                            std::vector<std::string> addresses;
                            for (const auto& each : results) addresses.push_back(each.endpoint().address().to_string());
                            self->weigh(addresses);
                          });
}

// Clients try a name's addresses in order, and would hang at one that is silent. This machine's own refuse at once.
void MasterName::weigh(const std::vector<std::string>& addresses) {
  if (!done_) return;
  if (first_address_.empty() && !addresses.empty()) first_address_ = addresses.front();
  const auto is_own = [](const std::string& address) { return net::interface_of(address).has_value(); };
  const bool fits = !addresses.empty() && (addresses.front() == address_ ||
                                           (is_own(address_) && is_own(addresses.front()) &&
                                            (listens_everywhere_ || std::ranges::count(addresses, address_) > 0)));
  if (fits) return finish(names_.front());
  names_.erase(names_.begin());
  try_next();
}

void MasterName::finish(const std::optional<std::string>& name) {
  const Done done = std::exchange(done_, nullptr);
  cancel();
  if (done) done(name);
}

void MasterName::cancel() {
  done_ = nullptr;
  timeout_.cancel();
}

}  // namespace idistrun::agent
