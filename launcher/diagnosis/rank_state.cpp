#include "launcher/diagnosis/rank_state.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace idistrun::diagnosis {
namespace {

constexpr auto testimony_fields = [](auto& said, const auto& field) {
  field("joined", said.joined);
  field("collectives", said.collectives);
  field("wait", said.wait);
  field("groups", said.groups);
  field("stack", said.stack);
};

constexpr auto state_fields = [](auto& state, const auto& field) {
  field("rank", state.rank);
  field("node", state.node);
  field("host", state.host);
  field("pid", state.pid);
  field("condition", state.condition);
  field("inspected", state.inspected);
  field("answered", state.answered);
  field("has_current_stack", state.has_current_stack);
  field("said", state.said);
  field("idle", state.idle);
  field("waited", state.waited);
  field("unblocked", state.unblocked);
  field("cpu_percent", state.cpu_percent);
  field("memory_bytes", state.memory_bytes);
};

auto writer_to(nlohmann::json& json) {
  return [&json](const char* name, const auto& value) { json[name] = value; };
}

auto reader_of(const nlohmann::json& json) {
  return [&json](const char* name, auto& value) {
    if (json.contains(name)) json.at(name).get_to(value);
  };
}

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(StackFrame, function, file, line, offset)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Wait, operation, data, group, number, peers, joining, queued)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(GroupProgress, name, first_rank, size, entered, arrivals)

void to_json(nlohmann::json& json, const SelfReport& self_report) { testimony_fields(self_report, writer_to(json)); }
void from_json(const nlohmann::json& json, SelfReport& self_report) { testimony_fields(self_report, reader_of(json)); }
void to_json(nlohmann::json& json, const RankState& state) { state_fields(state, writer_to(json)); }
void from_json(const nlohmann::json& json, RankState& state) { state_fields(state, reader_of(json)); }

std::string describe(const Wait& wait) {
  std::string text = wait.operation;
  if (wait.number > 0) text += fmt::format(" #{}", wait.number);
  if (!wait.data.empty()) text += fmt::format(" ({})", wait.data);
  const std::string name = wait.group.substr(0, wait.group.rfind('@'));
  if (wait.number > 0 && name != "0") text += " of group " + name;
  return text;
}

}  // namespace idistrun::diagnosis
