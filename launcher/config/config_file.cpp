#include "launcher/config/config_file.hpp"

#include <fmt/format.h>

#define TOML_ENABLE_FORMATTERS 0
#include <toml++/toml.h>

#include <algorithm>

#include "launcher/cli/options.hpp"
#include "launcher/config/text_file.hpp"

namespace idistrun::config {
namespace {

constexpr int config_version = 1;

std::string scalar(const toml::node& node, const std::string& origin) {
  if (const auto* text = node.as_string(); text && text->get().find('\0') == std::string::npos) return text->get();
  if (const auto* number = node.as_integer()) return std::to_string(number->get());
  if (const auto* number = node.as_floating_point()) return fmt::format("{}", number->get());
  if (const auto* on = node.as_boolean()) return on->get() ? "true" : "false";
  throw cli::UsageError(origin + ": expected a string, a number, true or false");
}

// As a name, 1.10 is not 1.1. TOML has a key and its number on one line.
std::string number_as_written(const std::string& line) {
  const std::string_view value = std::string_view(line).substr(line.find('=') + 1);
  return std::string(cli::trimmed(value.substr(0, value.find('#'))));
}

bool takes_path(const cli::Option& option) {
  const bool is_for_shell = option.name == "host-discovery-script";
  return (option.value == "FILE" || option.value == "DIR") && !is_for_shell;
}

bool takes_name(const cli::Option& option) {
  return takes_path(option) || option.value == "ID" || option.value == "NAME" || option.value == "HOST";
}

// An empty value counts as none. Without its hosts, its secret or another of its files, a different job would run.
void require_value(const cli::Option& option, const toml::node& node, const std::string& origin) {
  if (node.is_boolean() && takes_name(option)) {
    throw cli::UsageError(origin + ": expected a name in quotes; to go without one, remove the line");
  }
  const bool is_hosts = option.name == "hosts";
  if (option.value != "FILE" && !is_hosts) return;
  const auto is_blank = [](const toml::node& each) {
    return each.is_string() && cli::trimmed(each.as_string()->get()).empty();
  };
  const auto* list = node.as_array();
  if (list ? std::any_of(list->begin(), list->end(), is_blank) || (is_hosts && list->empty()) : is_blank(node)) {
    throw cli::UsageError(origin + ": the value is empty; give one, or remove the line");
  }
}

void add_option(cli::Settings& settings, const cli::Option& option, const toml::node& node, const std::string& origin) {
  const auto* list = node.as_array();
  if (!list) return settings.add(option.name, {scalar(node, origin), origin});
  if (option.has(cli::Option::repeatable)) {
    for (const toml::node& item : *list) settings.add(option.name, {scalar(item, origin), origin});
    return;
  }
  if (option.value != "LIST") throw cli::UsageError(origin + ": expected one value, not a list");
  std::string joined;
  for (const toml::node& item : *list) {
    if (!joined.empty()) joined += ',';
    // In a list of filters, two commas stand for one.
    for (const char c : scalar(item, origin)) joined.append(c == ',' && option.name.ends_with("filters") ? 2 : 1, c);
  }
  settings.add(option.name, {joined, origin});
}

[[noreturn]] void reject_toml(const std::string& path, std::size_t line, std::string_view reason) {
  throw cli::UsageError(
      fmt::format("{}:{}: not valid TOML: {}; a line looks like: master-addr = \"n1\"", path, line, reason));
}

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

// toml++ 3.3 has undefined behaviour on some malformed files: in table headers, inline tables and times, and wherever
// it asks whether a letter beyond ASCII is white space. No option needs any of those, so they are refused beforehand.
void require_toml_subset(std::string_view text, const std::string& path) {
  constexpr int dot_limit = 1000;  // toml++ recurses once for each part of a dotted key, with no limit of its own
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

toml::table parse_table(std::string_view text, const std::string& path) {
  require_toml_subset(text, path);
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    reject_toml(path, error.source().begin.line, error.description());
  }
}

}  // namespace

cli::Settings parse_config(std::string_view bytes, const std::string& path) {
  const std::string text = decode_text(bytes, path);
  const std::vector<std::string> lines = cli::split(text, '\n');
  const toml::table table = parse_table(text, path);
  const auto origin_of = [&](std::string_view key, const toml::node& node) {
    return fmt::format("{}:{}: {}", path, node.source().begin.line, key);
  };
  if (const toml::node* version = table.get("version")) {
    const std::string origin = origin_of("version", *version);
    if (scalar(*version, origin) != std::to_string(config_version)) {
      throw cli::UsageError(fmt::format("{}: this idistrun reads version {} only", origin, config_version));
    }
  }

  cli::Settings settings;
  for (const auto& [key, node] : table) {
    if (key == "version") continue;
    const std::string origin = origin_of(key, node);
    const cli::Option* option = cli::find_option(key);
    if (node.is_table()) throw cli::UsageError(origin + ": options go at the top level, not in a table");
    if (!option) {
      const auto nearest = cli::nearest_option(key);
      throw cli::UsageError(origin + ": no such option; " +
                            (nearest.empty() ? "see --help" : fmt::format("did you mean {}?", nearest)));
    }
    if (option->has(cli::Option::command_line_only))
      throw cli::UsageError(origin + ": this works only on the command line");
    if (const auto earlier = settings.all(option->name); !earlier.empty()) {
      throw cli::UsageError(fmt::format("{}: also set at {}; keep one", origin, earlier.front().origin));
    }
    require_value(*option, node, origin);
    if (node.is_number() && takes_name(*option)) {
      settings.add(option->name, {number_as_written(lines.at(node.source().begin.line - 1)), origin});
    } else {
      add_option(settings, *option, node, origin);
    }
    if (takes_path(*option)) std::ranges::for_each(settings.all(option->name), require_literal_path);
  }
  return settings;
}

}  // namespace idistrun::config
