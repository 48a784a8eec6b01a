#include "launcher/control/frames.hpp"

#include <boost/endian/conversion.hpp>
#include <climits>
#include <cstdint>

#include "launcher/cli/options.hpp"
#include "runtime/base/bytes.hpp"

namespace idistrun::control {
namespace {

constexpr std::string_view request_version = "idistrun-request-1";

// A request is a list of fields, each ended by a NUL, which no argument, variable or option can hold.
class Fields {
 public:
  explicit Fields(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  std::string next() {
    const auto end = rest_.find('\0');
    if (end == std::string_view::npos) throw BadFrame();
    std::string field(rest_.substr(0, end));
    rest_.remove_prefix(end + 1);
    return field;
  }

 private:
  std::string_view rest_;
};

void read_entry(const std::string& tag, Fields& fields, job::LaunchRequest& request) {
  const std::string first = fields.next();
  if (tag == "program") {
    request.line.program = first;
  } else if (tag == "argument") {
    request.line.arguments.push_back(first);
  } else if (tag == "variable") {
    request.environment[first] = fields.next();
  } else if (tag == "option" && cli::find_option(first)) {
    request.line.settings.add(first, {fields.next(), fields.next()});
  } else if (const auto rank = cli::parse_integer(first, 0, INT_MAX); tag == "preset" && rank) {
    request.preset = job::PresetRank{fields.next(), *rank, {fields.next()}};
  } else if (const auto mask = cli::parse_integer(first, 0, 0777); tag == "umask" && mask) {
    request.umask = mask;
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
  if (size > control_frame_limit || std::string_view("HOSFIR").find(bytes[0]) == std::string_view::npos)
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
  Fields fields(payload);
  if (fields.next() != request_version) throw BadFrame();
  job::LaunchRequest request{.line = {.launcher = fields.next()},
                             .folder = fields.next(),
                             .secret = fields.next(),
                             .mark = fields.next(),
                             .is_interactive = !fields.next().empty()};
  while (!fields.empty()) read_entry(fields.next(), fields, request);
  return request;
}

}  // namespace idistrun::control
