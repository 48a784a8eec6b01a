#include "launcher/config/hosts.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <climits>
#include <functional>
#include <map>
#include <set>
#include <utility>

#include "launcher/config/text_file.hpp"
#include "runtime/base/slurm.hpp"

namespace idistrun::config {
namespace {

constexpr std::string_view host_forms = "expected such as n1, n1:4, n1 slots=4, n[1-8]:4, user@n1 or [fd00::1]:4";

// What spreadsheets, sinfo and kubectl write above a column of hosts.
constexpr auto headings = std::to_array<std::string_view>(
    {"address",   "host",       "host_name", "hostfile", "hostname", "hostnames", "hosts",
     "ip",        "ip_address", "machine",   "machines", "name",     "node",      "node_addr",
     "node_name", "nodelist",   "nodename",  "nodes",    "server",   "servers"});

[[noreturn]] void reject_size(const cli::Setting& line, std::string_view reason) {
  try {
    line.reject(reason);
  } catch (const cli::UsageError& error) {
    throw LimitError(error.what());
  }
}

bool is_plain_name(std::string_view text, std::string_view more = "") {
  const auto fits = [&](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) || c == '.' || c == '-' || c == '_' ||
           more.find(c) != std::string_view::npos;
  };
  return !text.empty() && text.size() < 256 && text[0] != '-' && std::ranges::all_of(text, fits);
}

bool is_any_address(const std::string& text) { return is_address(AF_INET, text) || is_ipv6(text); }

// Such as 4.0 or 10.0.0.010, which the resolver would take for some other address.
bool is_stray_number(const std::string& name) {
  return name.find_first_not_of("0123456789.") == std::string::npos && !is_address(AF_INET, name);
}

int slot_count(const cli::Setting& line, std::string_view text) {
  if (const auto count = cli::parse_integer(text, 1, workers_per_node_limit)) return *count;
  const std::string reason = fmt::format("expected from 1 to {} slots; for ssh's port, use -p", workers_per_node_limit);
  if (cli::parse_integer(text, 1, INT_MAX)) reject_size(line, reason);
  line.reject(reason);
}

// Without the word slots, the number is where other tools have ssh's port.
int unnamed_slot_count(const cli::Setting& line, const Host& host, std::string_view text) {
  const int count = slot_count(line, text);
  if ((count > 1000 && count % 1024 != 0) || (!host.user.empty() && (count == 22 || count == 222))) {
    line.reject(fmt::format("{0} may be slots or ssh's port; write slots={0}, or leave it out and give -p {0}", count));
  }
  return count;
}

// What a word of a list stands for: one host, or those of a range.
struct HostRange {
  Host host;  // with the name as it is written
  std::vector<std::string> names;
};

// [USER@]NAME[:SLOTS], where NAME may hold ranges.
HostRange read_entry(const cli::Setting& line, std::string_view text) {
  Host host;
  if (const auto at = text.rfind('@'); at != std::string_view::npos) {
    host.user = text.substr(0, at);
    if (!is_plain_name(host.user, "@")) line.reject(host_forms);
    text.remove_prefix(at + 1);
  }
  const auto colon = text.ends_with(']') ? std::string_view::npos : text.rfind(':');
  host.name = text.substr(0, colon);
  if (is_ipv6(host.name) && colon != std::string_view::npos) {
    line.reject(fmt::format("this is ambiguous; write [{}] for an address, or [{}]{} for an address and slots", text,
                            host.name, text.substr(colon)));
  }
  if (is_ipv6(std::string(text))) {
    host.name = text;
  } else if (colon != std::string_view::npos) {
    host.slots = unnamed_slot_count(line, host, text.substr(colon + 1));
  }
  if (host.name.starts_with('[') && host.name.ends_with(']')) {
    if (std::string inner = host.name.substr(1, host.name.size() - 2); is_ipv6(inner)) host.name = std::move(inner);
  }
  std::vector<std::string> names = idist::slurm::expand_host_list(host.name);
  if (names.empty() && host.name.find('[') != std::string::npos) {
    reject_size(line, fmt::format("expected a range such as n[1-8,10], of at most {} hosts", node_limit));
  }
  if (names.empty() || !std::ranges::all_of(names, is_host) || std::ranges::any_of(names, is_stray_number)) {
    line.reject(host_forms);
  }
  return {std::move(host), std::move(names)};
}

// With one blank between words, none around = and :, and `slots 4` and `slots:4` as `slots=4`.
std::string tightened(std::string_view text) {
  std::string tight;
  bool gap = false;
  for (; !text.empty(); text.remove_prefix(1)) {
    const bool no_break = text.starts_with(no_break_space);
    if (no_break) text.remove_prefix(1);
    const char c = text.front();
    if (no_break || c == ' ' || c == '\t') {
      gap = !tight.empty() && tight.back() != '=' && (tight.back() != ':' || tight.ends_with("::"));
      continue;
    }
    if (std::exchange(gap, false) && c != '=' && (c != ':' || text.starts_with("::"))) tight += ' ';
    if (tight.size() > 6 && std::isdigit(static_cast<unsigned char>(c))) {
      const std::string last = cli::lower_case(std::string_view(tight).substr(tight.size() - 7));
      if (last == " slots " || last == " slots:" || last == ",slots " || last == ",slots:") tight.back() = '=';
    }
    tight += c;
  }
  return tight;
}

// Calls `take` with each entry of the text, once the words that give its slots have been read.
void read_entries(const cli::Setting& line, std::string_view text, const std::function<void(const HostRange&)>& take) {
  std::optional<HostRange> last;
  for (const std::string_view word : idist::slurm::list_entries(text)) {
    const auto equals = word.find('=');
    const bool is_number = cli::parse_integer(word, INT_MIN, INT_MAX).has_value();
    if (equals == std::string_view::npos && !is_number) {
      if (last) take(*last);
      last = read_entry(line, word);
      continue;
    }
    const std::string key = is_number ? "slots" : cli::lower_case(word.substr(0, equals));
    if (!last || (key != "slots" && key != "max_slots" && key != "max-slots")) line.reject(host_forms);
    if (key != "slots") continue;
    Host& host = last->host;
    if (host.slots) line.reject("the slots are given twice; keep one");
    host.slots = is_number ? unnamed_slot_count(line, host, word) : slot_count(line, word.substr(equals + 1));
  }
  if (last) take(*last);
}

class HostList {
 public:
  void add(const cli::Setting& line, const HostRange& entry) {
    // Each mention is a slot, so this bounds the work on any input.
    mentions_ += entry.names.size();
    if (mentions_ > job_worker_limit) reject_size(line, fmt::format("the limit is {} workers", job_worker_limit));
    for (const std::string& name : entry.names) {
      const auto [position, is_new] = positions_.try_emplace(cli::lower_case(name), hosts.size());
      if (is_new) {
        hosts.push_back({name, entry.host.user, entry.host.slots});
        continue;
      }
      Host& first = hosts[position->second];
      if (first.user != entry.host.user) line.reject(name + " is also listed with another user; keep one");
      first.slots = first.slots.value_or(1) + entry.host.slots.value_or(1);
      if (first.slots > workers_per_node_limit) {
        reject_size(line, fmt::format("the slots of {} add up past the limit of {}", name, workers_per_node_limit));
      }
    }
    if (hosts.size() > node_limit) reject_size(line, fmt::format("the limit is {} hosts", node_limit));
  }

  std::vector<Host> hosts;

 private:
  std::map<std::string, std::size_t> positions_;
  std::size_t mentions_ = 0;
};

std::string without_numbers(const std::string& name) {
  std::string letters = cli::lower_case(name);
  std::erase_if(letters, [](unsigned char c) { return std::isdigit(c) || c == '[' || c == ']' || c == ','; });
  return letters;
}

// Whether a file's line lists hosts, and is no row of a table whose other columns hold an address, an alias or a
// remark.
bool is_list(const std::vector<Host>& row, bool is_whole_file_with_commas) {
  const auto all_agree_on = [&row](const auto& property) {
    return std::ranges::all_of(row, [&](const Host& host) { return property(host) == property(row.front()); });
  };
  if (row.size() < 2) return true;
  if (!all_agree_on([](const Host& host) { return host.slots.has_value(); })) return false;
  if (!all_agree_on([](const Host& host) { return is_any_address(host.name); })) return false;
  if (is_whole_file_with_commas) return true;
  if (is_any_address(row.front().name)) return row.front().slots.has_value();
  return all_agree_on([](const Host& host) { return without_numbers(host.name); });
}

// Drops a heading that says what we take the columns for anyway. Any other would pass for a host.
bool drop_heading(std::vector<cli::Setting>& lines) {
  if (lines.empty()) return false;
  const std::string text = cli::lower_case(tightened(lines.front().value.substr(0, lines.front().value.find('#'))));
  const auto words = idist::slurm::list_entries(text);
  if (words.empty() || std::ranges::count(headings, words.front()) == 0) return false;
  if (words.size() == 2 && words.back() == "slots") {
    lines.erase(lines.begin());
    return true;
  }
  if (lines.size() > 1 && text.find_first_of("0123456789") == std::string::npos) {
    lines.front().reject(
        fmt::format("this may be a heading; put # before it, or write {}:1 if it is a host", words.front()));
  }
  return false;
}

std::vector<Host> read_lines(std::vector<cli::Setting> lines) {
  const bool has_slots_column = drop_heading(lines);
  HostList list;
  for (const cli::Setting& line : lines) {
    const std::string text = tightened(std::string_view(line.value).substr(0, line.value.find('#')));
    std::vector<Host> row;
    read_entries(line, text, [&](const HostRange& entry) {
      if (has_slots_column && !entry.host.slots) line.reject("the heading says that slots follow each host; add them");
      if (cli::lower_case(entry.host.name) == "total") line.reject("this looks like a table's sum; put # before it");
      row.push_back(entry.host);
      list.add(line, entry);
    });
    if (!is_list(row, lines.size() == 1 && std::ranges::count(text, ',') + 1 >= std::ssize(row))) {
      line.reject("this may be several hosts, or one with more columns; give each host a line, with only its slots");
    }
  }
  return std::move(list.hosts);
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

bool is_host(const std::string& text) { return is_ipv6(text) || is_plain_name(text); }

std::vector<Host> parse_hosts(const std::vector<cli::Setting>& lists) {
  HostList list;
  for (const cli::Setting& setting : lists) {
    read_entries(setting, tightened(setting.value), [&](const HostRange& entry) { list.add(setting, entry); });
  }
  if (list.hosts.empty()) lists.back().reject(host_forms);
  return std::move(list.hosts);
}

std::vector<Host> parse_host_file(std::string_view bytes, const std::string& path) {
  std::vector<Host> hosts = read_lines(content_lines(bytes, path));
  if (hosts.empty()) throw cli::UsageError(path + " names no host; a line looks like: n1 slots=4");
  return hosts;
}

std::vector<Host> parse_discovered_hosts(std::string_view bytes) {
  std::vector<cli::Setting> lines;
  std::set<std::string> seen;
  for (cli::Setting& line : content_lines(bytes, "output")) {
    if (seen.insert(line.value).second) lines.push_back(std::move(line));
  }
  return read_lines(std::move(lines));
}

}  // namespace idistrun::config
