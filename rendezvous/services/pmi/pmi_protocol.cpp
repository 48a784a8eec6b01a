#include "rendezvous/services/pmi/pmi_protocol.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <map>
#include <numeric>

namespace idistrun::services {
namespace {

std::map<std::string_view, std::string_view> words_of(std::string_view line) {
  std::map<std::string_view, std::string_view> words;
  while (!line.empty()) {
    const std::string_view word = line.substr(0, line.find(' '));
    if (const auto equals = word.find('='); equals != std::string_view::npos) {
      words.emplace(word.substr(0, equals), word.substr(equals + 1));
    }
    line.remove_prefix(std::min(word.size() + 1, line.size()));
  }
  return words;
}

// Runs of equal nodes, each as (first node, nodes, workers on each).
std::string process_mapping(const std::vector<int>& sizes) {
  std::string text = "(vector";
  for (auto first = sizes.begin(), end = first; first != sizes.end(); first = end) {
    end = std::find_if(first, sizes.end(), [&](int size) { return size != *first; });
    text += fmt::format(",({},{},{})", first - sizes.begin(), end - first, *first);
  }
  return text + ")";
}

int size_of(const PmiWorld& world) { return std::accumulate(world.node_sizes.begin(), world.node_sizes.end(), 0); }

int number_in(std::string_view digits, int fallback) {
  std::from_chars(digits.begin(), digits.end(), fallback);
  return fallback;
}

}  // namespace

int abort_exit_code(int asked_for) { return std::max(1, asked_for & 0xff); }

PmiRequest read_pmi(std::string_view line, const PmiWorld& world) {
  using Kind = PmiRequest::Kind;
  auto words = words_of(line);
  const std::string_view command = words["cmd"];
  const auto reply = [](Kind kind, const std::string& text) { return PmiRequest{.kind = kind, .reply = text + "\n"}; };
  if (command == "initack") return {.kind = Kind::greeting, .rank = number_in(words["pmiid"], -1)};
  if (command == "init") {
    const int code = words["pmi_version"] == "1" ? 0 : -1;
    return reply(Kind::init, fmt::format("cmd=response_to_init pmi_version=1 pmi_subversion=1 rc={}", code));
  }
  if (command == "get_maxes") {
    return reply(Kind::other,
                 fmt::format("cmd=maxes kvsname_max=256 keylen_max=64 vallen_max={} rc=0", pmi_value_limit));
  }
  if (command == "get_appnum") return reply(Kind::other, "cmd=appnum appnum=0 rc=0");
  if (command == "get_my_kvsname") return reply(Kind::other, "cmd=my_kvsname kvsname=" + world.name + " rc=0");
  if (command == "get_universe_size") {
    return reply(Kind::other, fmt::format("cmd=universe_size size={} rc=0", size_of(world)));
  }
  if (command == "barrier_in") return {Kind::barrier};
  if (command == "abort") return {.kind = Kind::abort, .code = abort_exit_code(number_in(words["exitcode"], 0))};
  if (command == "finalize") return reply(Kind::finalize, "cmd=finalize_ack rc=0");
  if (command == "publish_name" || command == "unpublish_name" || command == "lookup_name") {
    return reply(Kind::other,
                 fmt::format("cmd={}_result rc=-1 msg=no_name_service", command.substr(0, command.find('_'))));
  }

  const std::string key(words["key"]);
  if (key.empty() || key.size() > pmi_key_limit) return {Kind::junk};
  if (command == "put") return {Kind::put, key, std::string(words["value"]), "cmd=put_result rc=0\n"};
  if (command != "get") return {Kind::junk};
  if (key != "PMI_process_mapping") return {Kind::get, key};
  // Without it, MPICH compares host names.
  const std::string mapping = process_mapping(world.node_sizes);
  return {.reply = pmi_get_reply(mapping.size() < pmi_value_limit - 64 ? &mapping : nullptr)};
}

std::vector<std::string> mpich_segments(std::string_view world_name, int node_rank) {
  std::uint32_t hash = 2166136261U;  // FNV-1a
  for (const char c : world_name) hash = (hash ^ static_cast<unsigned char>(c)) * 16777619U;
  return {fmt::format("/dev/shm/mpich_shm_{:x}_{}", hash, node_rank),
          fmt::format("/dev/shm/mpich_vci_{:x}_{}", hash, node_rank)};
}

std::string pmi_greeting_reply(int rank, const PmiWorld& world) {
  return fmt::format("cmd=initack\ncmd=set size={}\ncmd=set rank={}\ncmd=set debug=0\n", size_of(world), rank);
}

std::string pmi_get_reply(const std::string* value) {
  return value ? "cmd=get_result rc=0 value=" + *value + "\n" : "cmd=get_result rc=-1 msg=key_not_found\n";
}

}  // namespace idistrun::services
