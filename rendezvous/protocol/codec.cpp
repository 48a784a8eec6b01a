#include "rendezvous/protocol/codec.hpp"

#include <array>
#include <ranges>
#include <utility>

#include "rendezvous/protocol/json.hpp"
#include "rendezvous/protocol/wording.hpp"

namespace idistrun::membership {
namespace {

constexpr int depth_limit = 10;

// A field may be added to an entry under the same version.
constexpr int entry_version = 2;

// The keys of an entry that differ from the members' names.
struct StoredKey {
  const char* parent;
  const char* name;
  const char* stored;
};
constexpr auto stored_keys = std::to_array<StoredKey>({{"/job_state", "sampled_nodes", "witnesses"},
                                                       {"/job_state", "reason", "cause"},
                                                       {"", "job_state", "standing"},
                                                       {"", "term", "epoch"},
                                                       {"", "leader", "holder"},
                                                       {"", "voters", "council"},
                                                       {"", "old_voters", "former"}});

void rename_key(nlohmann::json& entry, const char* parent, const char* from, const char* to) {
  auto& object = entry.at(nlohmann::json::json_pointer(parent)).get_ref<nlohmann::json::object_t&>();
  if (auto field = object.extract(from)) object[to] = std::move(field.mapped());
}

template <class T>
T parse(std::string_view text, void (*prepare)(nlohmann::json&) = nullptr) {
  const auto within_depth = [](int depth, nlohmann::json::parse_event_t /*event*/, nlohmann::json& /*parsed*/) {
    if (depth > depth_limit) throw ProtocolError("it sent a message that is nested too deeply");
    return true;
  };
  try {
    auto json = nlohmann::json::parse(text, within_depth);
    if (prepare) prepare(json);
    T value;
    wire::read(json, value);
    return value;
  } catch (const nlohmann::json::exception&) {
    throw ProtocolError("it sent a malformed message");
  }
}

}  // namespace

std::string encode(const Message& message) { return wire::json_text(wire::write(message)); }

Message decode(std::string_view payload) {
  auto message = parse<Message>(payload);
  // Only a registry does without voters.
  if (const auto* state = std::get_if<ClusterState>(&message); state && state->voters.empty()) wire::refuse("voters");
  return message;
}

std::string encode_entry(const ClusterState& state) {
  nlohmann::json entry = wire::write(state);
  for (const StoredKey& key : stored_keys) rename_key(entry, key.parent, key.name, key.stored);
  entry["standing"]["reason"] = describe(state.job_state.reason);
  entry["type"] = "charter";
  entry["protocol"] = entry_version;
  return wire::json_text(entry);
}

ClusterState decode_entry(std::string_view text) {
  return parse<ClusterState>(text, [](nlohmann::json& entry) {
    if (entry.at("protocol") != entry_version || entry.at("type") != "charter")
      throw ProtocolError("it has another version");
    // The first entries had the reason in words only.
    nlohmann::json& job_state = entry.at("standing");
    const std::string words = job_state.value("reason", "");
    job_state.emplace(
        "cause", wire::write(Reason{.kind = words.empty() ? Reason::Kind::none : Reason::Kind::other, .text = words}));
    for (const auto& key : std::views::reverse(stored_keys)) rename_key(entry, key.parent, key.stored, key.name);
  });
}

SelfReport decode_self_report(std::string_view text) { return parse<SelfReport>(text); }

}  // namespace idistrun::membership
