#include "launcher/cli/settings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <climits>

#include "launcher/cli/options.hpp"

namespace idistrun::cli {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// torchrun's numbers are Python's, which may have a plus sign, and underscores between digits.
std::string plain_number(std::string_view text) {
  text = trimmed(text);
  std::string plain;
  for (std::size_t i = text.starts_with('+') ? 1 : 0; i < text.size(); ++i) {
    const bool is_separator =
        text[i] == '_' && i > 0 && i + 1 < text.size() && is_digit(text[i - 1]) && is_digit(text[i + 1]);
    if (!is_separator) plain += text[i];
  }
  return plain;
}

// Catches a misspelt name in our own code.
const Option& option_named(std::string_view name) {
  const auto found = std::ranges::find(all_options(), name, &Option::name);
  if (found == all_options().end()) throw std::logic_error(fmt::format("no option is named {}", name));
  return *found;
}

}  // namespace

void Setting::reject(std::string_view reason) const {
  constexpr std::size_t shown = 200;
  throw UsageError(fmt::format("{} {}{}: {}", origin, shell_line({value.substr(0, shown)}),
                               value.size() > shown ? "..." : "", reason));
}

int Setting::integer(int low, int high) const {
  const std::string plain = plain_number(value);
  const auto number = parse_integer(plain, low, high);
  // A row of nines is how scripts say "no limit".
  const bool is_huge = !plain.empty() && std::ranges::all_of(plain, is_digit) && !parse_integer(plain, 0, INT_MAX);
  if (is_huge && high == INT_MAX) return high;
  if (!number) reject(fmt::format("expected a whole number from {} to {}", low, high));
  return *number;
}

Duration Setting::duration() const {
  const auto parsed = parse_duration(plain_number(value));
  if (!parsed) reject("expected a time such as 90, 1.5, 30s, 5m or 2h");
  return *parsed;
}

bool Setting::boolean() const {
  if (const auto number = parse_integer(value, INT_MIN, INT_MAX)) return *number != 0;
  const std::string word = lower_case(trimmed(value));
  if (word == "true" || word == "t" || word == "yes" || word == "y" || word == "on") return true;
  if (word == "false" || word == "f" || word == "no" || word == "n" || word == "off") return false;
  reject("expected 1, 0, true or false");
}

std::optional<Setting> variable_setting(const Environment& environment, const std::string& name) {
  const auto found = environment.find(name);
  if (found == environment.end() || found->second.empty()) return std::nullopt;
  return Setting{found->second, name};
}

std::function<std::optional<std::string>(const char*)> variables_of(const Environment& environment) {
  return [&environment](const char* name) {
    const auto setting = variable_setting(environment, name);
    return setting ? std::optional(setting->value) : std::nullopt;
  };
}

Settings Settings::from_variables(const Environment& environment) {
  Settings settings;
  for (const Option& option : all_options()) {
    if (!option.has(Option::from_variable)) continue;
    if (auto setting = variable_setting(environment, option.variable())) settings.add(option.name, std::move(*setting));
  }
  return settings;
}

void Settings::add(std::string_view name, Setting setting) { given_[std::string(name)].push_back(std::move(setting)); }

void Settings::remove(std::string_view name) { given_.erase(std::string(name)); }

void Settings::fill_from(const Settings& weaker) { given_.insert(weaker.given_.begin(), weaker.given_.end()); }

std::vector<Setting> Settings::all(std::string_view name) const {
  const auto found = given_.find(option_named(name).name);
  return found == given_.end() ? std::vector<Setting>() : found->second;
}

std::optional<Setting> Settings::find(std::string_view name) const {
  const auto given = all(name);
  if (given.empty() || given.back().value.empty()) return std::nullopt;
  return given.back();
}

bool Settings::is_on(std::string_view name) const {
  const auto setting = find(name);
  return setting && setting->boolean();
}

std::string Settings::text(std::string_view name, const std::string& fallback) const {
  const auto setting = find(name);
  return setting ? setting->value : fallback;
}

std::string Settings::choice(std::string_view name) const {
  const std::vector<std::string> choices = split(option_named(name).choices, ' ');
  const auto setting = find(name);
  if (!setting) return choices.front();
  if (std::ranges::count(choices, setting->value) == 0) {
    setting->reject(fmt::format("expected one of {}", fmt::join(choices, ", ")));
  }
  return setting->value;
}

}  // namespace idistrun::cli
