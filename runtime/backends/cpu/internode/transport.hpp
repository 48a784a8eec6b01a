// Runs the schedules of a group that spans nodes, over its mesh and on the caller's thread. Several pieces are under
// way at once, so the work within a node overlaps with the transfer between nodes. Serves one thread at a time.
//
// The frames of a collective's opening carry its signature. They lead the data on each link, in the same write, and the
// data does not wait for them. Only the caller's memory does: it is not written before all members are known to agree.
// If they do not, what is in flight is thrown away at the next call.
#pragma once

#include <deque>
#include <memory>

#include "runtime/backends/cpu/internode/schedule.hpp"
#include "runtime/backends/cpu/mesh/mesh.hpp"
#include "runtime/backends/cpu/shm/node.hpp"

namespace idist::detail::shm {

class InterNodeTransport {
 public:
  // Null kernels serve a collective that only copies.
  struct Kernels {
    Kernel partial = nullptr;
    Arithmetic final{};
  };

  InterNodeTransport(std::shared_ptr<Mesh> mesh, bool may_spin);

  // Returns false on all members, having written nothing, if their signatures differ. After an exception, the call
  // fails on all other members too, with the same cause.
  bool run(const OpContext& context, const Collective& collective, const Kernels& kernels);
  // Fails every member's present or next call. Safe from any thread.
  void give_up(const std::string& reason);

 private:
  static constexpr std::size_t window = Schedule::window;

  struct Header {
    std::uint64_t call;
    std::uint64_t signature;  // 0 from a member that has heard of a difference
    std::uint64_t piece;
    std::uint64_t bytes;
    std::uint64_t share_bytes;  // of an exchange: all pieces together
  };
  struct Track;
  struct Connection;
  struct Frame {
    Header header;
    Track* track;  // Null once its call is over.
    Connection* connection;
    int round;
    bool is_outgoing;
    bool writes_output;
    std::span<iovec> parts;  // what is left of its data
    bool is_released = false;
    bool is_done = false;
  };
  // A piece on its way through its rounds, or the opening.
  struct Track {
    Moves moves;
    std::vector<iovec> parts;
    std::vector<Frame> frames;
    // What the rounds so far have started, and how many frames are done from the first on.
    std::size_t started_moves = 0;
    std::size_t started_frames = 0;
    std::size_t done_frames = 0;

    bool is_done() const { return started_moves == moves.size() && done_frames == frames.size(); }
  };
  struct Connection {
    int peer;
    Lane lane;
    Link* link = nullptr;
    bool is_active = false;

    std::deque<Frame*> outgoing;
    std::size_t written = 0;  // of the first
    Frame remnant{};          // that was cut off half written, and must be filled up

    std::vector<Frame*> expected;
    Header header{};
    std::size_t read = 0;  // of the header, and then of its data
    Frame* incoming = nullptr;
    bool is_held_up = false;  // The frame that has arrived cannot be taken yet.

    bool is_expecting() const { return !expected.empty() || incoming; }
    // A remnant alone can wait, and its receiver may have ended.
    bool has_more() const { return !outgoing.empty() && outgoing.front()->is_released && outgoing.back()->track; }
  };

  void drive(const Schedule& schedule);
  void load(Track& track, std::uint64_t piece);
  Connection& connection_for(const Move& move, bool is_opening);
  bool is_linked(Connection& connection) const;
  // These return whether anything has happened.
  bool advance(Track& track);
  bool flush(Connection& connection);
  bool drain(Connection& connection);
  bool take_frame(Connection& connection);
  void compute(std::span<const Move> moves);
  void on_opening_frame(const Header& header);
  std::size_t share_bytes(const Move& move) const;
  bool is_output(std::span<const std::byte> range) const;
  void sleep(std::chrono::steady_clock::time_point since);
  int awaited_peer() const;
  void end_call();

  std::shared_ptr<Mesh> mesh_;
  bool may_spin_;
  std::size_t scratch_bytes_;
  // Scratch for each track. Pages are taken as they are first touched.
  std::unique_ptr<std::byte[]> memory_;
  std::vector<std::unique_ptr<Connection>> connections_;  // by peer and lane, made at first use
  std::atomic<std::uint64_t> ended_calls_ = 0;

  // The call under way.
  std::uint64_t call_ = 0;
  const OpContext* context_ = nullptr;
  const Collective* collective_ = nullptr;
  Kernels kernels_;
  Track opening_;
  std::array<Track, window> tracks_;
  std::size_t next_piece_ = 0;
  std::vector<Connection*> active_;
  std::size_t unheard_ = 0;  // frames of the opening
  bool agrees_ = true;       // so far
  // Kept only so that a call allocates little.
  std::vector<iovec> gathered_;
  std::vector<const std::byte*> operands_;
};

}  // namespace idist::detail::shm
