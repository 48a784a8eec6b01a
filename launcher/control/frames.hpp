// What a remote launcher writes to the stdin of each launcher that it starts. A frame is a letter, a u32 length and
// that many bytes. The first one other than a heartbeat is the request. At the end of the stream, the launcher kills
// its workers.
#pragma once

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "launcher/job/remote_spec.hpp"

namespace idistrun::control {

struct Frame {
  enum class Kind : char {
    heartbeat = 'H',
    request = 'O',
    signal = 'S',        // its number, in one byte
    signal_first = 'F',  // the same for node 0 alone, which passes it on
    input = 'I',         // for the workers
    release = 'R',       // the nodes that may exit, each between blanks
    status = 'Q',        // a StatusQuestion
    tunnel = 'T',        // a TunnelPacket
    window = 'W',        // the new size of our terminal, as in the request
  };

  Kind kind = Kind::heartbeat;
  std::string payload;
};

struct BadFrame : std::runtime_error {
  BadFrame() : std::runtime_error("--serve-request is for idistrun's own use, and stdin holds no request from one") {}
};

std::string encode(const Frame& frame);

// How many bytes the frame that starts `bytes` takes, as far as they tell. Throws BadFrame.
std::size_t frame_size(std::string_view bytes);

// Removes the first frame from `bytes`, if it is whole.
std::optional<Frame> take_frame(std::string& bytes);

// Arguments and variables need not be UTF-8, so this is not JSON.
std::string encode(const job::LaunchRequest& request);
job::LaunchRequest decode_request(std::string_view payload);

}  // namespace idistrun::control
