#include "runtime/collectives/peer_watch.hpp"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <optional>
#include <utility>

#include "runtime/collectives/buffers.hpp"
#include "runtime/supervision/stop_request.hpp"
#include "runtime/supervision/warning.hpp"

namespace idist::detail {
namespace {

// Nobody sends this message, so the request for it completes only by failing, as it does on a closed connection.
std::optional<int> find_lost_peer(const Channel& host, int rank, int size) {
  const at::Tensor room = allocate(1, at::kByte, c10::kCPU);
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank && host.recv(room, peer, tags::never_sent).is_completed()) return peer;
  }
  return std::nullopt;
}

}  // namespace

void PeerWatch::watch(const Communicator& world) {
  thread_ = std::jthread([host = world.host(), rank = world.rank(), size = world.size()](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any pause;
    bool was_unanswered = false;
    while (!pause.wait_for(lock, stop, std::chrono::seconds(1), [&] { return stop.stop_requested(); })) {
      // A rank that is not stuck gets a whole round in which to come to its own end.
      const bool is_unanswered = has_unanswered_term();
      if (!std::exchange(was_unanswered, is_unanswered) || !is_unanswered) continue;
      if (const std::optional<int> lost = find_lost_peer(host, rank, size)) {
        notify(c10::str("rank ", rank, " ends on SIGTERM without saving, because rank ", *lost, " is gone"));
        std::signal(SIGTERM, SIG_DFL);
        ::kill(::getpid(), SIGTERM);
      }
    }
  });
}

}  // namespace idist::detail
