#include "launcher/control/frames.hpp"

#include <climits>

#include "launcher/cli/options.hpp"

namespace idistrun::control {
namespace {

constexpr std::string_view order_version = "idistrun-order-1";

// An order is a list of fields, each ended by a NUL, which no argument, variable or option can hold.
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

void read_entry(const std::string& tag, Fields& fields, job::Order& order) {
  const std::string first = fields.next();
  if (tag == "program") {
    order.line.program = first;
  } else if (tag == "argument") {
    order.line.arguments.push_back(first);
  } else if (tag == "variable") {
    order.environment[first] = fields.next();
  } else if (tag == "option" && cli::find_option(first)) {
    order.line.settings.add(first, {fields.next(), fields.next()});
  } else if (const auto rank = cli::parse_integer(first, 0, INT_MAX); tag == "posting" && rank) {
    order.posting = job::Posting{fields.next(), *rank, {fields.next()}};
  } else if (const auto mask = cli::parse_integer(first, 0, 0777); tag == "umask" && mask) {
    order.umask = mask;
  } else if (tag == "listens" && order.posting) {
    order.posting->listens = true;
  } else if (tag == "contact" && order.posting) {
    order.posting->contacts.push_back(first);
  } else if (tag == "host" && order.posting) {
    order.posting->hosts.push_back(first);
  } else {
    throw BadFrame();
  }
}

}  // namespace

std::string encode(const Frame& frame) {
  std::string bytes(1, static_cast<char>(frame.kind));
  for (int shift = 24; shift >= 0; shift -= 8) bytes += static_cast<char>(frame.payload.size() >> shift);
  return bytes + frame.payload;
}

std::size_t frame_size(std::string_view bytes) {
  if (bytes.size() < frame_header_size) return frame_header_size;
  std::size_t size = 0;
  for (const char byte : bytes.substr(1, frame_header_size - 1)) size = size << 8 | static_cast<unsigned char>(byte);
  if (size > front_frame_limit || std::string_view("HOSFIR").find(bytes[0]) == std::string_view::npos) throw BadFrame();
  return frame_header_size + size;
}

std::optional<Frame> take_frame(std::string& bytes) {
  const std::size_t size = frame_size(bytes);
  if (bytes.size() < size) return std::nullopt;
  Frame frame{static_cast<Frame::Kind>(bytes[0]), bytes.substr(frame_header_size, size - frame_header_size)};
  bytes.erase(0, size);
  return frame;
}

std::string encode(const job::Order& order) {
  std::string bytes;
  const auto put = [&](std::initializer_list<std::string_view> fields) {
    for (const std::string_view field : fields) bytes.append(field) += '\0';
  };
  put({order_version, order.line.launcher, order.folder, order.secret, order.mark, order.is_interactive ? "1" : ""});
  if (order.umask) put({"umask", std::to_string(*order.umask)});
  if (order.line.program) put({"program", *order.line.program});
  for (const std::string& argument : order.line.arguments) put({"argument", argument});
  for (const auto& [name, value] : order.environment) put({"variable", name, value});
  for (const cli::Option& option : cli::all_options()) {
    for (const cli::Setting& given : order.line.settings.all(option.name)) {
      put({"option", option.name, given.value, given.origin});
    }
  }
  if (const auto& posting = order.posting) {
    put({"posting", std::to_string(posting->node_rank), posting->job, posting->hosts.at(0)});
    if (posting->listens) put({"listens", ""});
    for (const std::string& host : posting->contacts) put({"contact", host});
    for (std::size_t i = 1; i < posting->hosts.size(); ++i) put({"host", posting->hosts[i]});
  }
  return bytes;
}

job::Order decode_order(std::string_view payload) {
  Fields fields(payload);
  if (fields.next() != order_version) throw BadFrame();
  job::Order order{.line = {.launcher = fields.next()},
                   .folder = fields.next(),
                   .secret = fields.next(),
                   .mark = fields.next(),
                   .is_interactive = !fields.next().empty()};
  while (!fields.empty()) read_entry(fields.next(), fields, order);
  return order;
}

}  // namespace idistrun::control
