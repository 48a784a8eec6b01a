#include "launcher/config/config_file.hpp"

#include <fmt/format.h>

#define TOML_ENABLE_FORMATTERS 0
#include <toml++/toml.h>

#include <algorithm>

#include "launcher/cli/options.hpp"
#include "launcher/config/text_file.hpp"
#include "launcher/config/toml_subset.hpp"

namespace idistrun::config {
namespace {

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
  return (option.value == "FILE" || option.value == "DIR") &&
         option.name != "host-discovery-script";  // a shell runs it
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
  if (!option.has(cli::Option::repeatable) && option.value != "LIST") {
    throw cli::UsageError(origin + ": expected one value, not a list");
  }
  if (option.has(cli::Option::repeatable)) {
    for (const toml::node& item : *list) settings.add(option.name, {scalar(item, origin), origin});
    return;
  }
  std::string joined;
  for (const toml::node& item : *list) {
    if (!joined.empty()) joined += ',';
    // In a list of filters, two commas stand for one.
    for (const char c : scalar(item, origin)) joined.append(c == ',' && option.name.ends_with("filters") ? 2 : 1, c);
  }
  settings.add(option.name, {joined, origin});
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
