#include "runtime/backends/cpu/internode/transport.hpp"

#include <algorithm>
#include <cstring>
#include <functional>

#include "runtime/backends/cpu/shm/backoff.hpp"
#include "runtime/backends/cpu/shm/failures.hpp"

namespace idist::detail::shm {
namespace {

constexpr std::uint64_t opening_piece = UINT64_MAX;

// Not discarding(), which may hold what another group has received.
iovec filler(std::size_t bytes) {
  static std::array<std::byte, 64 << 10> zeros{};
  return {zeros.data(), std::min(bytes, zeros.size())};
}

}  // namespace

InterNodeTransport::InterNodeTransport(std::shared_ptr<Mesh> mesh, bool may_spin)
    : mesh_(std::move(mesh)),
      may_spin_(may_spin),
      scratch_bytes_(Schedule::scratch_bytes(mesh_->topology())),
      memory_(std::make_unique_for_overwrite<std::byte[]>(window * scratch_bytes_)),
      connections_(std::size_t{2} * mesh_->topology().size()) {
  Schedule::opening(mesh_->topology(), mesh_->own(), opening_.moves);
}

bool InterNodeTransport::run(const OpContext& context, const Collective& collective, const Kernels& kernels) {
  context_ = &context;
  collective_ = &collective;
  kernels_ = kernels;
  ++call_;
  try {
    if (mesh_->failed_call.load(std::memory_order_relaxed) <= call_) mesh_->failure().raise();
    drive(Schedule(mesh_->topology(), mesh_->own(), collective));
  } catch (const std::exception& error) {
    const bool is_own = !dynamic_cast<const PeerFailure*>(&error) && !dynamic_cast<const Timeout*>(&error);
    mesh_->fail(is_own ? Failure::of(call_, given_up(mesh_->rank_of(mesh_->own()), error.what()))
                       : Failure::of(call_, error));
    // The peer that is gone may have left because of another, and said so.
    if (!is_own) mesh_->failure().raise();
    throw;
  }
  end_call();
  return agrees_;
}

void InterNodeTransport::give_up(const std::string& reason) {
  mesh_->fail(Failure::of(ended_calls_ + 1, given_up(mesh_->rank_of(mesh_->own()), reason)));
}

void InterNodeTransport::drive(const Schedule& schedule) {
  agrees_ = true;
  next_piece_ = 0;
  load(opening_, opening_piece);
  unheard_ = std::ranges::count(opening_.frames, false, &Frame::is_outgoing);
  // So that no data, which its receiver may be unable to take yet, gets ahead of them.
  for (Frame& frame : opening_.frames) {
    if (frame.is_outgoing) frame.connection->outgoing.push_back(&frame);
  }

  WaitObserver* observer = context_->wait_policy.observer;
  Backoff backoff(may_spin_, /*uses_sockets=*/true);
  for (bool is_first = true;; is_first = false) {
    bool has_moved = advance(opening_);
    for (; next_piece_ < schedule.pieces() && tracks_[next_piece_ % window].is_done(); ++next_piece_) {
      const std::size_t slot = next_piece_ % window;
      schedule.plan(next_piece_, &memory_[slot * scratch_bytes_], tracks_[slot].moves);
      load(tracks_[slot], next_piece_);
    }
    // The oldest first.
    for (std::size_t age = 0; age < window; ++age) has_moved |= advance(tracks_[(next_piece_ + age) % window]);
    const bool has_data = next_piece_ < schedule.pieces() || !std::ranges::all_of(tracks_, &Track::is_done);
    if (opening_.is_done() && !(agrees_ && has_data)) return;

    for (Connection* connection : active_) has_moved |= flush(*connection);
    if (is_first && observer) observer->on_posted();
    for (Connection* connection : active_) has_moved |= drain(*connection);
    if (has_moved) {
      backoff.reset();
    } else if (!backoff.pause()) {
      sleep(backoff.began());
    }
  }
}

// Turns the track's moves into frames.
void InterNodeTransport::load(Track& track, std::uint64_t piece) {
  track.started_moves = track.started_frames = track.done_frames = 0;
  track.frames.clear();
  track.parts.resize(track.moves.size());
  for (std::size_t index = 0; index < track.moves.size(); ++index) {
    const Move& move = track.moves[index];
    if (move.action < Move::Send) continue;
    track.parts[index] = {move.range.data(), move.range.size()};
    if (index == 0 || !move.continues(track.moves[index - 1])) {
      track.frames.push_back(
          {.header = {call_, context_->signature | 1, piece, 0, piece == opening_piece ? 0 : share_bytes(move)},
           .track = &track,
           .connection = &connection_for(move, piece == opening_piece),
           .round = move.round,
           .is_outgoing = move.action == Move::Send,
           .parts = {&track.parts[index], 0}});
    }
    Frame& frame = track.frames.back();
    frame.parts = {frame.parts.data(), frame.parts.size() + 1};
    frame.header.bytes += move.range.size();
    frame.writes_output |= !frame.is_outgoing && is_output(move.range);
  }
  for (Frame& frame : track.frames) {
    if (!frame.is_outgoing) frame.connection->expected.push_back(&frame);
  }
}

InterNodeTransport::Connection& InterNodeTransport::connection_for(const Move& move, bool is_opening) {
  // A leader's word to its own node comes last in the opening, and so would hold up its data.
  const Topology& topology = mesh_->topology();
  const int receiver = move.action == Move::Send ? move.peer : mesh_->own();
  const Lane lane = is_opening && topology.local_of(receiver) > 0 ? Lane::Verdicts : Lane::Collectives;
  auto& connection = connections_[2 * move.peer + (lane == Lane::Verdicts ? 1 : 0)];
  if (!connection) connection = std::make_unique<Connection>(Connection{move.peer, lane});
  if (!std::exchange(connection->is_active, true)) active_.push_back(connection.get());
  return *connection;
}

std::size_t InterNodeTransport::share_bytes(const Move& move) const {
  if (collective_->kind != Collective::Exchange) return 0;
  return (move.action == Move::Send ? collective_->outgoing : collective_->incoming)[move.peer]->size();
}

bool InterNodeTransport::is_output(std::span<const std::byte> range) const {
  const std::less<const std::byte*> is_before;
  const std::byte* end = memory_.get() + window * scratch_bytes_;
  return !range.empty() && (is_before(range.data(), memory_.get()) || !is_before(range.data(), end));
}

bool InterNodeTransport::advance(Track& track) {
  const std::size_t before = track.started_moves + track.done_frames;
  while (true) {
    while (track.done_frames < track.frames.size() && track.frames[track.done_frames].is_done) ++track.done_frames;
    if (track.done_frames < track.started_frames || track.started_moves == track.moves.size()) break;
    const std::span<const Move> rest = std::span(track.moves).subspan(track.started_moves);
    const int round = rest.front().round;
    const std::span moves(rest.begin(), std::ranges::upper_bound(rest, round, {}, &Move::round));
    const auto must_wait = [&](const Move& move) {
      return (move.action == Move::Result || move.action == Move::FinalResult) && is_output(move.range);
    };
    if ((unheard_ > 0 || !agrees_) && std::ranges::any_of(moves, must_wait)) break;
    compute(moves);
    track.started_moves += moves.size();
    for (Frame& frame : std::span(track.frames).subspan(track.started_frames)) {
      if (frame.round != round) break;
      ++track.started_frames;
      frame.is_released = true;
      if (&track == &opening_ && !agrees_) frame.header.signature = 0;
      if (&track != &opening_ && frame.is_outgoing) frame.connection->outgoing.push_back(&frame);
    }
  }
  return track.started_moves + track.done_frames != before;
}

void InterNodeTransport::compute(std::span<const Move> moves) {
  for (const auto& [action, round, peer, range] : moves) {
    if (action == Move::Operand) operands_.push_back(range.data());
    if (action != Move::Result && action != Move::FinalResult) continue;
    if (!kernels_.partial) {
      std::memcpy(range.data(), operands_.front(), range.size());
    } else {
      const Kernel kernel = action == Move::Result ? kernels_.partial : kernels_.final.kernel;
      kernel(operands_, std::array{range.data()}, range.size(), kernels_.final.divisor);
    }
    operands_.clear();
  }
}

bool InterNodeTransport::is_linked(Connection& connection) const {
  if (!connection.link) connection.link = mesh_->link(connection.peer, connection.lane);
  return connection.link != nullptr;
}

bool InterNodeTransport::flush(Connection& connection) try {
  if (!connection.has_more()) return false;
  if (!is_linked(connection)) return false;
  gathered_.clear();
  for (Frame* frame : connection.outgoing) {
    const std::size_t written = gathered_.empty() ? connection.written : 0;
    if (!frame->is_released) break;
    if (written < sizeof(Header)) {
      gathered_.push_back({reinterpret_cast<std::byte*>(&frame->header) + written, sizeof(Header) - written});
    }
    if (!frame->track)
      gathered_.push_back(filler(frame->header.bytes + sizeof(Header) - std::max(written, sizeof(Header))));
    if (frame->header.bytes > 0) gathered_.insert(gathered_.end(), frame->parts.begin(), frame->parts.end());
    // One piece at a time, so that what arrives meanwhile is taken while it is still in a cache.
    if (frame->header.bytes > 0) break;
  }
  const std::size_t moved = connection.link->write(gathered_);
  for (std::size_t left = moved; left > 0;) {
    Frame& frame = *connection.outgoing.front();
    const std::size_t whole = sizeof(Header) + frame.header.bytes;
    const std::size_t bytes = std::min(left, whole - connection.written);
    const std::size_t in_header = sizeof(Header) - std::min(connection.written, sizeof(Header));
    consume(frame.parts, bytes - std::min(bytes, in_header));
    left -= bytes;
    connection.written += bytes;
    if (connection.written < whole) break;
    frame.is_done = true;
    connection.written = 0;
    connection.outgoing.pop_front();
  }
  return moved > 0;
} catch (const LinkClosed&) {
  throw lost({mesh_->rank_of(connection.peer)});
}

bool InterNodeTransport::drain(Connection& connection) try {
  if (!connection.is_expecting()) return false;
  if (!is_linked(connection)) return false;
  bool has_moved = false;
  const auto read = [&](std::span<const iovec> parts) {
    const std::size_t bytes = connection.link->read(parts);
    connection.read += bytes;
    has_moved |= bytes > 0;
    return bytes;
  };
  while (connection.is_expecting()) {
    if (connection.read < sizeof(Header)) {
      read({{{reinterpret_cast<std::byte*>(&connection.header) + connection.read, sizeof(Header) - connection.read}}});
      if (connection.read < sizeof(Header)) break;
    }
    const bool is_stale = connection.header.call < call_;
    connection.is_held_up = !is_stale && !connection.incoming && !take_frame(connection);
    if (connection.is_held_up) break;
    if (const std::size_t left = sizeof(Header) + connection.header.bytes - connection.read; left > 0) {
      const std::size_t bytes = is_stale ? read({{discarding(left)}}) : read(connection.incoming->parts);
      if (!is_stale) consume(connection.incoming->parts, bytes);
      if (bytes < left) break;
    }
    has_moved = true;
    connection.read = 0;
    if (is_stale) continue;
    std::exchange(connection.incoming, nullptr)->is_done = true;
    if (connection.header.piece == opening_piece) on_opening_frame(connection.header);
    // What it completes may be due for sending.
    if (connection.header.bytes > 0) break;
  }
  return has_moved;
} catch (const LinkClosed&) {
  throw lost({mesh_->rank_of(connection.peer)});
}

// Finds what the header that has arrived belongs to. Each piece's frames come in the order of its rounds.
bool InterNodeTransport::take_frame(Connection& connection) {
  const Header& header = connection.header;
  const auto found = std::ranges::find(connection.expected, header.piece, [](Frame* one) { return one->header.piece; });
  if (header.call != call_ || found == connection.expected.end()) return false;
  const Frame& frame = **found;
  const bool is_agreed = unheard_ == 0 && agrees_;
  if (header.bytes != frame.header.bytes || header.share_bytes != frame.header.share_bytes) {
    if (!is_agreed) return false;
    throw wrong_size(mesh_->rank_of(connection.peer), header.share_bytes, mesh_->rank_of(mesh_->own()),
                     frame.header.share_bytes);
  }
  if (frame.writes_output && !is_agreed) return false;
  connection.incoming = *found;
  connection.expected.erase(found);
  return true;
}

void InterNodeTransport::on_opening_frame(const Header& header) {
  agrees_ &= header.signature == (context_->signature | 1);
  --unheard_;
}

void InterNodeTransport::sleep(std::chrono::steady_clock::time_point since) {
  const auto& [timeout, observer] = context_->wait_policy;
  if (observer) observer->on_long_wait();
  if (mesh_->failed_call <= call_) mesh_->failure().raise();
  mesh_->awaited = awaited_peer();
  const auto waited = std::chrono::floor<std::chrono::milliseconds>(std::chrono::steady_clock::now() - since);
  if (waited >= timeout) {
    throw timed_out(timeout, describe_ranks({{mesh_->rank_of(mesh_->find_straggler(mesh_->awaited))}}));
  }
  Sleeper sleeper(mesh_->bell(Lane::Collectives));
  for (const Connection* connection : active_) {
    if (!connection->link) continue;
    if (connection->is_expecting() && !connection->is_held_up) sleeper.watch(*connection->link, Link::In);
    if (connection->has_more()) sleeper.watch(*connection->link, Link::Out);
  }
  sleeper.sleep(timeout - waited);
  sleeper.wake();
}

// That of the oldest frame that is not done.
int InterNodeTransport::awaited_peer() const {
  const Track* oldest = &opening_;
  for (std::size_t age = 0; age < window && oldest->done_frames == oldest->frames.size(); ++age) {
    oldest = &tracks_[(next_piece_ + age) % window];
  }
  return oldest->frames.at(oldest->done_frames).connection->peer;
}

void InterNodeTransport::end_call() {
  for (Connection* connection : active_) {
    const bool is_half_written = connection->written > 0;
    if (is_half_written) connection->remnant = {.header = connection->outgoing.front()->header, .is_released = true};
    connection->outgoing.assign(is_half_written ? 1 : 0, &connection->remnant);
    connection->expected.clear();
    connection->incoming = nullptr;
    connection->is_active = connection->is_held_up = false;
  }
  active_.clear();
  for (Track& track : tracks_) {
    track.moves.clear();
    load(track, 0);
  }
  mesh_->awaited.store(Mesh::nobody, std::memory_order_relaxed);
  ended_calls_.store(call_, std::memory_order_relaxed);
}

}  // namespace idist::detail::shm
