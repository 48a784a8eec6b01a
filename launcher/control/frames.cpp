#include "launcher/control/frames.hpp"

#include <boost/endian/conversion.hpp>
#include <climits>
#include <cstdint>
#include <utility>

#include "launcher/cli/options.hpp"
#include "runtime/base/bytes.hpp"

namespace idistrun::control {
namespace {

constexpr std::size_t frame_header_size = 5;
constexpr std::size_t control_frame_limit = std::size_t{64} << 20;
constexpr std::string_view request_version = "idistrun-request-1";

// A request is a list of fields, each ended by a NUL, which no argument, variable or option can hold.
std::string take_field(std::string_view& rest) {
  const auto end = rest.find('\0');
  if (end == std::string_view::npos) throw BadFrame();
  return std::string(std::exchange(rest, rest.substr(end + 1)).substr(0, end));
}

void read_entry(std::string_view& rest, job::LaunchRequest& request) {
  const std::string tag = take_field(rest), first = take_field(rest);
  if (tag == "program") {
    request.line.program = first;
  } else if (tag == "argument") {
    request.line.arguments.push_back(first);
  } else if (tag == "variable") {
    request.environment[first] = take_field(rest);
  } else if (tag == "option" && cli::find_option(first)) {
    request.line.settings.add(first, {take_field(rest), take_field(rest)});
  } else if (const auto rank = cli::parse_integer(first, 0, INT_MAX); tag == "preset" && rank) {
    request.preset = job::PresetRank{take_field(rest), *rank, {take_field(rest)}};
  } else if (const auto mask = cli::parse_integer(first, 0, 0777); tag == "umask" && mask) {
    request.umask = mask;
  } else if (tag == "window") {
    request.window = first;
  } else if (tag == "listens" && request.preset) {
    request.preset->listens = true;
  } else if (tag == "contact" && request.preset) {
    request.preset->contacts.push_back(first);
  } else if (tag == "host" && request.preset) {
    request.preset->hosts.push_back(first);
  } else {
    throw BadFrame();
  }
}

}  // namespace

std::string encode(const Frame& frame) {
  const auto size = boost::endian::native_to_big<std::uint32_t>(frame.payload.size());
  return static_cast<char>(frame.kind) + idist::bytes_of(size) + frame.payload;
}

std::size_t frame_size(std::string_view bytes) {
  if (bytes.size() < frame_header_size) return frame_header_size;
  const std::size_t size = boost::endian::big_to_native(idist::value_at<std::uint32_t>(&bytes[1]));
  if (size > control_frame_limit || std::string_view("HOSFIRQTW").find(bytes[0]) == std::string_view::npos)
    throw BadFrame();
  return frame_header_size + size;
}

std::optional<Frame> take_frame(std::string& bytes) {
  const std::size_t size = frame_size(bytes);
  if (bytes.size() < size) return std::nullopt;
  Frame frame{static_cast<Frame::Kind>(bytes[0]), bytes.substr(frame_header_size, size - frame_header_size)};
  bytes.erase(0, size);
  return frame;
}

std::string encode(const job::LaunchRequest& request) {
  std::string bytes;
  const auto put = [&](std::initializer_list<std::string_view> fields) {
    for (const std::string_view field : fields) bytes.append(field) += '\0';
  };
  put({request_version, request.line.launcher, request.folder, request.secret, request.mark,
       request.is_interactive ? "1" : ""});
  if (request.umask) put({"umask", std::to_string(*request.umask)});
  if (!request.window.empty()) put({"window", request.window});
  if (request.line.program) put({"program", *request.line.program});
  for (const std::string& argument : request.line.arguments) put({"argument", argument});
  for (const auto& [name, value] : request.environment) put({"variable", name, value});
  for (const cli::Option& option : cli::all_options()) {
    for (const cli::Setting& given : request.line.settings.all(option.name)) {
      put({"option", option.name, given.value, given.origin});
    }
  }
  if (const auto& preset = request.preset) {
    put({"preset", std::to_string(preset->node_rank), preset->job, preset->hosts.at(0)});
    if (preset->listens) put({"listens", ""});
    for (const std::string& host : preset->contacts) put({"contact", host});
    for (std::size_t i = 1; i < preset->hosts.size(); ++i) put({"host", preset->hosts[i]});
  }
  return bytes;
}

job::LaunchRequest decode_request(std::string_view payload) {
  std::string_view rest = payload;
  if (take_field(rest) != request_version) throw BadFrame();
  job::LaunchRequest request{.line = {.launcher = take_field(rest)},
                             .folder = take_field(rest),
                             .secret = take_field(rest),
                             .mark = take_field(rest),
                             .is_interactive = !take_field(rest).empty()};
  while (!rest.empty()) read_entry(rest, request);
  return request;
}

}  // namespace idistrun::control
