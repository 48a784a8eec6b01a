#include "rendezvous/net/codec.hpp"

#include <nlohmann/json.hpp>

#include "rendezvous/net/fields.hpp"
#include "rendezvous/net/framing.hpp"

namespace idistrun::net {
namespace {

using membership::ClusterState;
using membership::Duration;
using membership::Message;
using nlohmann::json;

// Of a stored format, which stays while the protocol between agents changes. A field may be added under the same one.
constexpr int entry_version = 2;
constexpr int depth_limit = 6;
constexpr std::int64_t amount_limit = std::int64_t{1} << 41;  // in milliseconds, 69 years
constexpr std::size_t voter_count_limit = 64;

struct Writer {
  json& object;

  template <class Number>
  void operator()(const char* name, Number value, Number /*low*/, Number /*high*/) {
    object[name] = static_cast<int>(value);
  }
  void operator()(const char* name, std::int64_t& value) { object[name] = value; }
  void operator()(const char* name, Duration& value) {
    object[name] = std::min<std::int64_t>(value.count(), amount_limit);
  }
  void operator()(const char* name, bool& value) { object[name] = value; }
  void operator()(const char* name, std::string& value) { object[name] = value; }
  template <class Part>
  void operator()(const char* name, Part& part) {
    Writer nested{object[name]};
    wire::fields(part, nested);
  }
  template <class Part>
  void operator()(const char* name, std::vector<Part>& parts) {
    json& list = object[name] = json::array();
    for (Part& part : parts) {
      Writer nested{list.emplace_back()};
      wire::fields(part, nested);
    }
  }
};

struct Reader {
  const json& object;
  bool is_entry;  // which may be older than some of its fields

  void operator()(const char* name, auto& value, auto... range) {
    if (!is_entry || object.contains(name)) read(name, value, range...);
  }

  std::int64_t number(const char* name, std::int64_t low, std::int64_t high) const {
    const json& value = object.at(name);
    if (!value.is_number_integer() || value.get<double>() < static_cast<double>(low) ||
        value.get<double>() > static_cast<double>(high)) {
      throw ProtocolError(std::string("it sent an impossible ") + name);
    }
    return value.get<std::int64_t>();
  }
  template <class Number>
  void read(const char* name, Number& value, Number low, Number high) {
    value = static_cast<Number>(number(name, static_cast<int>(low), static_cast<int>(high)));
  }
  void read(const char* name, std::int64_t& value) { value = number(name, 0, amount_limit); }
  void read(const char* name, Duration& value) { value = Duration(number(name, 0, amount_limit)); }
  void read(const char* name, bool& value) { object.at(name).get_to(value); }
  void read(const char* name, std::string& value) { object.at(name).get_to(value); }
  template <class Part>
  void read(const char* name, Part& part) {
    Reader nested{object.at(name), is_entry};
    wire::fields(part, nested);
  }
  template <class Part>
  void read(const char* name, std::vector<Part>& parts) {
    for (const json& item : object.at(name)) {
      Reader nested{item, is_entry};
      wire::fields(parts.emplace_back(), nested);
    }
  }
};

json write(Message message) {
  json object{{"type", wire::types.at(message.index())}};
  Writer writer{object};
  std::visit([&](auto& each) { wire::fields(each, writer); }, message);
  return object;
}

// Workers' output and file names need not be UTF-8.
std::string dump(const json& object) { return object.dump(-1, ' ', false, json::error_handler_t::replace); }

template <std::size_t index = 0>
Message read_alternative(const json& object, bool is_entry) {
  if constexpr (index == std::variant_size_v<Message>) {
    throw ProtocolError("it sent a message of an unknown type");
  } else {
    if (object.at("type").get_ref<const std::string&>() != wire::types[index])
      return read_alternative<index + 1>(object, is_entry);
    std::variant_alternative_t<index, Message> message;
    Reader reader{object, is_entry};
    wire::fields(message, reader);
    return message;
  }
}

// What no single field shows.
void check(const Message& message) {
  if (const auto* start = std::get_if<membership::Start>(&message)) {
    long workers = 0;
    for (const membership::Run& run : start->layout) {
      workers += long{run.nodes} * run.workers;
      if (workers > wire::most) throw ProtocolError("it sent an impossible layout");
    }
    if (start->place.node_rank == membership::unstated) throw ProtocolError("it sent an impossible node_rank");
  }
  const auto* cluster_state = std::get_if<ClusterState>(&message);
  if (cluster_state && std::max({cluster_state->voters.size(), cluster_state->former.size(),
                                 cluster_state->job_state.sampled_nodes.size()}) > voter_count_limit) {
    throw ProtocolError("it sent an impossible council");
  }
}

Message read(std::string_view payload, bool is_entry) {
  const auto within_depth = [](int depth, json::parse_event_t /*event*/, json& /*parsed*/) {
    if (depth > depth_limit) throw ProtocolError("it sent a message that is nested too deeply");
    return true;
  };
  try {
    const json object = json::parse(payload, within_depth);
    if (is_entry && object.at("protocol") != entry_version) throw ProtocolError("it has another version");
    Message message = read_alternative(object, is_entry);
    check(message);
    // Only a registry does without one.
    if (const auto* cluster_state = std::get_if<ClusterState>(&message);
        cluster_state ? !is_entry && cluster_state->voters.empty() : is_entry) {
      throw ProtocolError("it sent an impossible charter");
    }
    return message;
  } catch (const json::exception&) {
    throw ProtocolError("it sent a malformed message");
  }
}

}  // namespace

std::string encode(const Message& message) { return dump(write(message)); }
Message decode(std::string_view payload) { return read(payload, false); }

std::string encode_entry(const ClusterState& cluster_state) {
  json object = write(cluster_state);
  object["protocol"] = entry_version;
  return dump(object);
}

ClusterState decode_entry(std::string_view text) { return std::get<ClusterState>(read(text, true)); }

}  // namespace idistrun::net
