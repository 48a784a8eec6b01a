#include "launcher/job/hosts.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <climits>
#include <map>
#include <set>
#include <utility>

#include "launcher/job/spec.hpp"
#include "launcher/job/text_file.hpp"
#include "runtime/contract/slurm.hpp"

namespace idistrun::job {
namespace {

constexpr std::string_view host_forms = "expected such as n1, n1:4, n1 slots=4, n[1-8]:4, user@n1 or [fd00::1]:4";

bool is_plain_name(std::string_view text, std::string_view more = "") {
  const auto fits = [&](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) || c == '.' || c == '-' || c == '_' ||
           more.find(c) != std::string_view::npos;
  };
  return !text.empty() && text.size() < 256 && text[0] != '-' && std::ranges::all_of(text, fits);
}

int slot_count(const Setting& line, std::string_view text) {
  if (const auto count = parse_integer(text, 1, workers_per_node_limit)) return *count;
  line.reject(fmt::format("expected from 1 to {} slots; for ssh's port, use -p", workers_per_node_limit));
}

// [USER@]NAME[:SLOTS], where NAME may hold ranges.
std::vector<Host> read_entry(const Setting& line, std::string_view text) {
  Host host;
  if (const auto at = text.rfind('@'); at != std::string_view::npos) {
    host.user = text.substr(0, at);
    if (!is_plain_name(host.user, "@")) line.reject(host_forms);
    text.remove_prefix(at + 1);
  }
  const auto colon = text.ends_with(']') ? std::string_view::npos : text.rfind(':');
  host.name = text.substr(0, colon);
  const bool is_whole_address = is_ipv6(std::string(text));
  if (is_ipv6(host.name) && colon != std::string_view::npos) {
    line.reject(fmt::format("this is ambiguous; write [{}] for an address, or [{}]{} for an address and slots", text,
                            host.name, text.substr(colon)));
  }
  if (is_whole_address) {
    host.name = text;
    return {host};
  }
  if (colon != std::string_view::npos) host.slots = slot_count(line, text.substr(colon + 1));

  std::vector<std::string> names = idist::slurm::expand_host_list(host.name);
  if (host.name.starts_with('[') && host.name.ends_with(']')) {
    if (const std::string inner = host.name.substr(1, host.name.size() - 2); is_ipv6(inner)) names = {inner};
  }
  if (names.empty() || !std::ranges::all_of(names, is_host)) line.reject(host_forms);
  std::vector<Host> hosts(names.size(), host);
  for (std::size_t i = 0; i < names.size(); ++i) hosts[i].name = names[i];
  return hosts;
}

class HostList {
 public:
  void read(const Setting& line, std::string_view text) {
    std::vector<Host> pending;  // the last entry, which its slots may still follow
    for (const std::string_view word : idist::slurm::list_entries(text)) {
      const auto equals = word.find('=');
      const std::string key = lower_case(word.substr(0, equals));
      if (equals == std::string_view::npos && !parse_integer(word, INT_MIN, INT_MAX)) {
        add(line, pending);
        pending = read_entry(line, word);
      } else if (pending.empty() || (key != "slots" && key != "max_slots" && key != "max-slots" && key != word)) {
        line.reject(host_forms);
      } else if (!key.starts_with("max")) {
        if (pending.front().slots) line.reject("the slots are given twice; keep one");
        const int slots = slot_count(line, word.substr(equals + 1));
        for (Host& host : pending) host.slots = slots;
      }
    }
    add(line, pending);
  }

  std::vector<Host> take() { return std::move(hosts_); }

 private:
  void add(const Setting& line, const std::vector<Host>& hosts) {
    for (const Host& host : hosts) {
      const auto [place, is_new] = places_.emplace(lower_case(host.name), hosts_.size());
      if (is_new) {
        hosts_.push_back(host);
        continue;
      }
      Host& first = hosts_[place->second];
      if (first.user != host.user) line.reject(host.name + " is also listed with another user; keep one");
      first.slots = slot_count(line, std::to_string(first.slots.value_or(1) + host.slots.value_or(1)));
    }
    if (hosts_.size() > node_limit) line.reject(fmt::format("the limit is {} hosts", node_limit));
  }

  std::vector<Host> hosts_;
  std::map<std::string, std::size_t> places_;
};

// Without the blanks that people put around = and :, and with no-break spaces as plain ones.
std::string tightened(std::string_view text) {
  std::string tight;
  bool gap = false;
  for (; !text.empty(); text.remove_prefix(1)) {
    const bool no_break = text.starts_with("\xc2\xa0");
    if (no_break) text.remove_prefix(1);
    const char c = text.front();
    if (no_break || c == ' ' || c == '\t') {
      gap = !tight.empty() && tight.back() != '=' && tight.back() != ':';
      continue;
    }
    if (std::exchange(gap, false) && c != '=' && (c != ':' || text.starts_with("::"))) tight += ' ';
    tight += c;
  }
  return tight;
}

// As in /etc/hosts.
bool is_address_and_name(const std::string& text) {
  const std::vector<std::string> words = split(text, ' ');
  return words.size() > 1 && (is_address(AF_INET, words[0]) || is_ipv6(words[0])) &&
         std::isalpha(static_cast<unsigned char>(words[1][0])) && words[1].find('=') == std::string::npos;
}

std::vector<Host> read_lines(const std::vector<Setting>& lines) {
  HostList list;
  for (const Setting& line : lines) {
    const std::string text = tightened(std::string_view(line.value).substr(0, line.value.find('#')));
    if (is_address_and_name(text))
      line.reject("this may be one host or two; keep the address or the name, or add a comma");
    list.read(line, text);
  }
  return list.take();
}

}  // namespace

bool is_address(int family, const std::string& text) {
  in6_addr storage{};
  return inet_pton(family, text.c_str(), &storage) == 1;
}

bool is_ipv6(const std::string& text) {
  const auto zone = text.find('%');
  return is_address(AF_INET6, text.substr(0, zone)) &&
         (zone == std::string::npos || is_plain_name(std::string_view(text).substr(zone + 1)));
}

bool is_loopback(const std::string& host) {
  return lower_case(host) == "localhost" || host.starts_with("127.") || host == "::1";
}

bool is_host(const std::string& text) { return is_ipv6(text) || is_plain_name(text); }

std::vector<Host> parse_hosts(const std::vector<Setting>& lists) {
  HostList list;
  for (const Setting& setting : lists) list.read(setting, setting.value);
  std::vector<Host> hosts = list.take();
  if (hosts.empty()) lists.back().reject(host_forms);
  return hosts;
}

std::vector<Host> parse_host_file(std::string_view bytes, const std::string& path) {
  std::vector<Host> hosts = read_lines(content_lines(bytes, path));
  if (hosts.empty()) throw UsageError(path + " names no host; a line looks like: n1 slots=4");
  return hosts;
}

std::vector<Host> parse_discovered_hosts(std::string_view bytes) {
  std::vector<Setting> lines;
  std::set<std::string> seen;
  for (Setting& line : content_lines(bytes, "output")) {
    if (seen.insert(line.value).second) lines.push_back(std::move(line));
  }
  return read_lines(lines);
}

}  // namespace idistrun::job
