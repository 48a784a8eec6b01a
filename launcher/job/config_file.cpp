#include "launcher/job/config_file.hpp"

#include <fmt/format.h>

// toml++ checks its own assumptions with asserts, which NDEBUG turns into undefined behaviour. Neither may meet a
// user's malformed file.
#define TOML_ASSERT(condition) static_cast<void>(0)
#define TOML_ENABLE_FORMATTERS 0
#undef NDEBUG
#include <toml++/toml.h>

#include <algorithm>

#include "launcher/job/options.hpp"

namespace idistrun::job {
namespace {

// toml++ recurses once for each part of a dotted key, with no limit of its own.
constexpr long dots_per_line_limit = 1000;

std::string scalar(const toml::node& node, const std::string& origin) {
  if (const auto* text = node.as_string(); text && text->get().find('\0') == std::string::npos) return text->get();
  if (const auto* number = node.as_integer()) return std::to_string(number->get());
  if (const auto* number = node.as_floating_point()) return fmt::format("{}", number->get());
  if (const auto* on = node.as_boolean()) return on->get() ? "true" : "false";
  throw UsageError(origin + ": expected a string, a number, true or false");
}

void add_option(Settings& settings, const Option& option, const toml::node& node, const std::string& origin) {
  const auto* list = node.as_array();
  if (!list) return settings.add(option.name, {scalar(node, origin), origin});
  if (!option.has(Option::repeatable) && option.value != "LIST") {
    throw UsageError(origin + ": expected one value, not a list");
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
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw UsageError(path + " is in UTF-16; save it as UTF-8");
  }
  int number = 0;
  for (const std::string& line : split(text, '\n')) {
    ++number;
    if (std::ranges::count(line, '.') > dots_per_line_limit) {
      throw UsageError(
          fmt::format("{}:{}: more than {} dots in one line; split it", path, number, dots_per_line_limit));
    }
  }
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw UsageError(fmt::format("{}:{}: not valid TOML: {}; a line looks like: master-addr = \"n1\"", path,
                                 error.source().begin.line, error.description()));
  }
}

}  // namespace

Settings parse_config(std::string_view text, const std::string& path) {
  const toml::table table = parse_table(text, path);
  const auto origin_of = [&](std::string_view key, const toml::node& node) {
    return fmt::format("{}:{}: {}", path, node.source().begin.line, key);
  };
  if (const toml::node* version = table.get("version")) {
    const std::string origin = origin_of("version", *version);
    if (scalar(*version, origin) != std::to_string(config_version)) {
      throw UsageError(fmt::format("{}: this idistrun reads version {} only", origin, config_version));
    }
  }

  Settings settings;
  for (const auto& [key, node] : table) {
    if (key == "version") continue;
    const std::string origin = origin_of(key, node);
    const Option* option = find_option(key);
    if (node.is_table()) throw UsageError(origin + ": options go at the top level, not in a table");
    if (!option) {
      const auto nearest = nearest_option(key);
      throw UsageError(origin + ": no such option; " +
                       (nearest.empty() ? "see --help" : fmt::format("did you mean {}?", nearest)));
    }
    if (option->has(Option::command_line_only)) throw UsageError(origin + ": this works only on the command line");
    if (const auto earlier = settings.all(option->name); !earlier.empty()) {
      throw UsageError(fmt::format("{}: also set at {}; keep one", origin, earlier.front().origin));
    }
    add_option(settings, *option, node, origin);
  }
  return settings;
}

}  // namespace idistrun::job
