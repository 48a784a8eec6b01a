#include "rendezvous/net/codec.hpp"

#include <array>
#include <climits>
#include <csignal>
#include <nlohmann/json.hpp>

#include "rendezvous/membership/roster.hpp"
#include "rendezvous/net/session.hpp"

namespace idistrun::net {
namespace {

using namespace membership;
using nlohmann::json;

constexpr int depth_limit = 4;
constexpr int most = world_size_limit;

// In the order of the variants' alternatives.
constexpr std::array to_coordinator_types{"hello", "heartbeat", "failed", "done", "interrupt", "notify", "note"};
constexpr std::array to_member_types{"waiting", "heartbeat", "start", "stop", "notify", "finish", "note"};

// Each message's fields are listed once, for both Writer and Reader.
void fields(Heartbeat& /*m*/, auto& /*field*/) {}
void fields(Hello& m, auto& field) {
  field("min_nodes", m.min_nodes, 1, most);
  field("max_nodes", m.max_nodes, m.min_nodes, most);
  field("run_id", m.run_id);
  field("role", m.role);
  field("program", m.program);
  field("host", m.host);
  field("workers", m.workers, 1, most);
  field("node_rank", m.node_rank, unstated, m.max_nodes - 1);
  field("insists", m.insists);
  field("scheduler_order", m.scheduler_order, unstated, INT_MAX);
  field("advertised_address", m.advertised_address);
}
void fields(Failed& m, auto& field) {
  field("generation", m.generation, 0, INT_MAX);
  field("certain", m.certain);
}
void fields(Done& m, auto& field) {
  field("generation", m.generation, 0, INT_MAX);
  field("evidence", m.evidence);
}
void fields(Interrupt& m, auto& field) {
  field("signal", m.signal, 1, NSIG - 1);
  field("delivered", m.delivered);
  field("time_limit", m.time_limit);
}
void fields(Notify& m, auto& field) { field("signal", m.signal, 1, NSIG - 1); }
void fields(Note& m, auto& field) {
  field("to", m.to, Note::everyone, most);
  field("text", m.text);
  field("from", m.from, 0, most);
  field("generation", m.generation, 0, INT_MAX);
}
void fields(Waiting& m, auto& field) { field("status", m.status); }
void fields(Place& m, auto& field) {
  field("host", m.host);
  field("node_rank", m.node_rank, 0, most);
  field("first_rank", m.first_rank, 0, most);
  field("workers", m.workers, 1, most);
}
void fields(Run& m, auto& field) {
  field("nodes", m.nodes, 1, most);
  field("workers", m.workers, 1, most);
}
void fields(Start& m, auto& field) {
  field("generation", m.generation, 0, INT_MAX);
  field("restarts", m.restarts, 0, INT_MAX);
  field("max_restarts", m.max_restarts, 0, INT_MAX);
  field("node_count", m.node_count, 1, most);
  field("world_size", m.world_size, 1, most);
  field("role_first_rank", m.role_first_rank, 0, most);
  field("role_size", m.role_size, 1, most);
  field("layout", m.layout);
  field("place", m.place);
  field("coordinator", m.coordinator);
  field("serves_store", m.serves_store);
  field("coordinator_address", m.coordinator_address);
  field("first_node_address", m.first_node_address);
  field("reason", m.reason);
}
void fields(Stop& m, auto& field) {
  field("generation", m.generation, 0, INT_MAX);
  field("signal", m.signal, 1, NSIG - 1);
  field("delivered", m.delivered);
}
void fields(Finish& m, auto& field) {
  field("code", m.code, 0, 255);
  field("verdict", m.verdict);
  field("details", m.details);
}

struct Writer {
  json& object;

  void operator()(const char* name, int value, int /*low*/, int /*high*/) { object[name] = value; }
  void operator()(const char* name, bool value) { object[name] = value; }
  void operator()(const char* name, const std::string& value) { object[name] = value; }
  void operator()(const char* name, Place& place) {
    Writer nested{object[name]};
    fields(place, nested);
  }
  void operator()(const char* name, std::vector<Run>& runs) {
    json& list = object[name] = json::array();
    for (Run& run : runs) {
      Writer nested{list.emplace_back()};
      fields(run, nested);
    }
  }
};

struct Reader {
  const json& object;

  void operator()(const char* name, int& value, int low, int high) {
    const json& number = object.at(name);
    if (!number.is_number_integer() || number.get<double>() < low || number.get<double>() > high) {
      throw ProtocolError(std::string("it sent an impossible ") + name);
    }
    value = number.get<int>();
  }
  void operator()(const char* name, bool& value) { object.at(name).get_to(value); }
  void operator()(const char* name, std::string& value) { object.at(name).get_to(value); }
  void operator()(const char* name, Place& place) {
    Reader nested{object.at(name)};
    fields(place, nested);
  }
  void operator()(const char* name, std::vector<Run>& runs) {
    long workers = 0;
    for (const json& item : object.at(name)) {
      Reader nested{item};
      fields(runs.emplace_back(), nested);
      workers += long{runs.back().nodes} * runs.back().workers;
      if (workers > most) throw ProtocolError("it sent an impossible layout");
    }
  }
};

template <class Message>
std::string write(Message message, const auto& types) {
  json object{{"type", types.at(message.index())}};
  Writer writer{object};
  std::visit([&](auto& each) { fields(each, writer); }, message);
  // Workers' output and file names need not be UTF-8.
  return object.dump(-1, ' ', false, json::error_handler_t::replace);
}

template <class Message, std::size_t index = 0>
Message read_alternative(const json& object, const auto& types) {
  if constexpr (index == std::variant_size_v<Message>) {
    throw ProtocolError("it sent a message of an unknown type");
  } else {
    if (object.at("type") != types[index]) return read_alternative<Message, index + 1>(object, types);
    std::variant_alternative_t<index, Message> message;
    Reader reader{object};
    fields(message, reader);
    return message;
  }
}

template <class Message>
Message read(std::string_view payload, const auto& types) {
  const auto within_depth = [](int depth, json::parse_event_t /*event*/, json& /*parsed*/) {
    if (depth > depth_limit) throw ProtocolError("it sent a message that is nested too deeply");
    return true;
  };
  try {
    return read_alternative<Message>(json::parse(payload, within_depth), types);
  } catch (const json::exception&) {
    throw ProtocolError("it sent a malformed message");
  }
}

}  // namespace

std::string encode(const ToCoordinator& message) { return write(message, to_coordinator_types); }
std::string encode(const ToMember& message) { return write(message, to_member_types); }

ToCoordinator decode_to_coordinator(std::string_view payload) {
  return read<ToCoordinator>(payload, to_coordinator_types);
}
ToMember decode_to_member(std::string_view payload) { return read<ToMember>(payload, to_member_types); }

}  // namespace idistrun::net
