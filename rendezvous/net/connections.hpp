// An agent's connections to other launchers and to itself, by number. What happens on them becomes events.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "rendezvous/net/dial.hpp"
#include "rendezvous/protocol/effects.hpp"

namespace idistrun::net {

membership::Route route_of(const Socket& socket);

// Must live as long as the event loop runs. A line that has been hung up causes no more events.
class Lines {
 public:
  using LineId = membership::LineId;

  Lines(boost::asio::any_io_executor executor, Secret secret, std::function<void(membership::Event)> deliver);

  // Gives the line a number, without an event.
  LineId adopt(Greeted greeted);
  void call(LineId line, const std::string& hosts, int port);
  void call_self(LineId line, const membership::Route& route);
  void send(LineId line, const membership::Message& message);
  void hang_up(LineId line);
  // Calls `done` once those that were hung up on have done the same, or have had long enough to.
  void drain(std::function<void()> done);

 private:
  struct Line {
    std::shared_ptr<Dialling> dialling;
    std::shared_ptr<Channel> channel;
    std::optional<LineId> other_end;  // in this process
    membership::Route route;
  };

  void open(LineId line, Greeted greeted);
  void post(LineId line, membership::Event event);
  void forget(LineId line);

  boost::asio::any_io_executor executor_;
  Secret secret_;
  std::function<void(membership::Event)> deliver_;
  std::map<LineId, Line> lines_;
  std::map<LineId, std::shared_ptr<Channel>> closing_;
  LineId last_adopted_ = 1;
  std::function<void()> drained_;
};

}  // namespace idistrun::net
