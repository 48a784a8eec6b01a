// Finds a name for MASTER_ADDR that leads, from this node, to an address that is known to work.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace idistrun::agent {

class MasterName : public std::enable_shared_from_this<MasterName> {
 public:
  using Done = std::function<void(const std::optional<std::string>& name)>;

  MasterName(const boost::asio::any_io_executor& executor, std::string address, bool listens_everywhere);

  // Calls `done` with the first that fits, perhaps at once. A slow name service is not waited for.
  void choose(std::vector<std::string> names, Done done);
  void cancel();
  // Where the first name that resolved leads, whether or not it fits.
  const std::string& first_address() const { return first_address_; }

 private:
  void try_next();
  void weigh(const std::vector<std::string>& addresses);
  void finish(const std::optional<std::string>& name);

  std::string address_;
  bool listens_everywhere_;
  boost::asio::ip::tcp::resolver resolver_;
  boost::asio::steady_timer timeout_;
  std::vector<std::string> names_;
  std::string first_address_;
  Done done_;
};

}  // namespace idistrun::agent
