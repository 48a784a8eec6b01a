#include "launcher/config/toml_subset.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "launcher/cli/settings.hpp"

namespace idistrun::config {
namespace {

// toml++ recurses once for each part of a dotted key, with no limit of its own.
constexpr int dot_limit = 1000;

bool is_ascii(char c) { return static_cast<unsigned char>(c) < 128; }

// Of the string that `text` starts with. It stops short at a letter beyond ASCII that is the first after a backslash.
std::size_t string_length(std::string_view text) {
  const std::string_view quote = text.substr(0, text.starts_with(std::string(3, text[0])) ? 3 : 1);
  std::size_t at = quote.size();
  for (; at < text.size() && !text.substr(at).starts_with(quote) && (quote.size() == 3 || text[at] != '\n'); ++at) {
    if (text[0] != '"' || text[at] != '\\') continue;
    const std::size_t next = text.find_first_not_of(" \t\n\v\f", ++at);
    if (next < text.size() && !is_ascii(text[next])) return next;
  }
  return quote.size() == 3 ? text.find_first_not_of(text[0], at) : at + 1;
}

}  // namespace

void require_toml_subset(std::string_view text, const std::string& path) {
  int open_lists = 0, dots = 0;
  std::size_t line_start = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const char c = rest.front();
    const std::size_t at = text.size() - rest.size();
    const auto line = [&] { return static_cast<std::size_t>(std::ranges::count(text.substr(0, at), '\n')) + 1; };
    if (c == '{' || (c == '[' && open_lists == 0 && cli::trimmed(text.substr(line_start, at - line_start)).empty())) {
      std::string_view name = text.substr(std::min(text.find_first_not_of("[ \t", line_start), text.size()));
      name = cli::trimmed(name.substr(0, name.find_first_of("=]\n")));
      throw cli::UsageError(fmt::format("{}:{}: {}: options go at the top level, not in a table", path, line(), name));
    }
    if (c == ':' || c == '}') reject_toml(path, line(), fmt::format("a value with '{}' needs quotes", c));
    if (!is_ascii(c)) reject_toml(path, line(), "a character beyond ASCII needs quotes, and no backslash before it");
    if (c == '.' && ++dots > dot_limit) reject_toml(path, line(), "there are too many dots outside quotes");
    open_lists += (c == '[') - (c == ']');
    if (c == '\n') line_start = at + 1;
    const std::size_t length = c == '#' ? rest.find('\n') : c == '"' || c == '\'' ? string_length(rest) : 1;
    rest.remove_prefix(std::min(length, rest.size()));
  }
}

void reject_toml(const std::string& path, std::size_t line, std::string_view reason) {
  throw cli::UsageError(
      fmt::format("{}:{}: not valid TOML: {}; a line looks like: master-addr = \"n1\"", path, line, reason));
}

}  // namespace idistrun::config
