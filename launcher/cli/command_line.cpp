// torchrun reads its options with Python's argparse, and horovodrun adds single-dash names such as -np. So each option
// is first rewritten into the one spelling that CLI11 reads the same way. No other file includes CLI11, which is slow.
#include "launcher/cli/command_line.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cctype>
#include <span>
#include <utility>

#include "launcher/cli/options.hpp"

namespace idistrun::cli {
namespace {

// Only if it starts with a dash and then a letter or another dash: "-1" and "-" are values, and so is "-- a b".
bool looks_like_option(std::string_view word) {
  if (word.starts_with("--") && word.find(' ') < word.find('=')) return false;
  return word.size() > 1 && word[0] == '-' && (word[1] == '-' || std::isalpha(static_cast<unsigned char>(word[1])));
}

[[noreturn]] void reject_unknown(std::string_view word) {
  const auto name = word.substr(0, word.find('='));
  const auto bare = name.substr(std::min(name.find_first_not_of('-'), name.size()));
  const auto nearest = bare == "n" ? "num-proc" : nearest_option(bare);  // as mpiexec has it
  throw UsageError(fmt::format("unknown option {}; {}", shell_line({std::string(name)}),
                               nearest.empty() ? "see --help" : fmt::format("did you mean --{}?", nearest)));
}

const std::string& take_word(std::span<const std::string>& words) { return std::exchange(words, words.subspan(1))[0]; }

// `attached` is what followed the name within its word. Empty if the value is.
std::string with_value(const Option& option, std::string_view attached, std::span<const std::string>& rest) {
  if (option.is_switch()) {
    if (!attached.empty()) throw UsageError(fmt::format("--{} takes no value", option.name));
    return fmt::format("--{}", option.name);
  }
  const bool takes_options = option.name.ends_with("-args");
  if (attached.empty() && (rest.empty() || (looks_like_option(rest.front()) && !takes_options))) {
    throw UsageError(fmt::format("--{0} needs a value: --{0} {1}", option.name, option.value));
  }
  std::string value = attached.empty() ? take_word(rest) : std::string(attached.substr(attached[0] == '=' ? 1 : 0));
  const bool takes_two = option.value.find(' ') != std::string_view::npos;
  if (takes_two && attached.empty() && !rest.empty() && parse_duration(rest.front())) value += " " + take_word(rest);
  if (!value.empty()) return fmt::format("--{}={}", option.name, value);
  // Without this one, the logs after it would be run as PROGRAM.
  if (option.name == "report") throw UsageError("--report needs an event log, but its value is empty");
  // An unset variable must not stand for another secret.
  if (option.name == "secret-file") throw UsageError("--secret-file needs a file, but its value is empty");
  return "";
}

std::string respell_long(std::string_view word, std::span<const std::string>& rest) {
  const std::string_view attached = word.substr(std::min(word.find('='), word.size()));
  const std::string name = with_dashes(word.substr(2, word.size() - attached.size() - 2));
  if (name.starts_with("no-") && attached.empty()) {
    if (const Option* option = find_option(name.substr(3)); option && option->has(Option::negatable))
      return "--" + name;
  }
  if (const Option* exact = find_option(name)) return with_value(*exact, attached, rest);
  const std::vector<std::string_view> meant = expand_abbreviation(name);
  if (meant.empty()) reject_unknown(word);
  if (meant.size() == 1) return with_value(*find_option(meant.front()), attached, rest);
  throw UsageError(fmt::format("--{} is ambiguous: it could be --{}", name, fmt::join(meant, " or --")));
}

// Takes the options off the front of `words`. Each comes back as --name, --no-name or --name=value, with its full name;
// one whose value is empty is dropped.
std::vector<std::string> take_options(std::span<const std::string>& words) {
  std::vector<std::string> options;
  while (!words.empty() && words.front() != "--" && looks_like_option(words.front())) {
    const std::string_view word = take_word(words);
    if (word.starts_with("--")) options.push_back(respell_long(word, words));
    // Switches may share a dash with one more option, as in -mr3.
    for (std::string_view letters = word.starts_with("--") ? "" : word.substr(1); !letters.empty();) {
      const auto matched = [&](const Option& o) { return letters.starts_with(o.alias) ? o.alias.size() : 0; };
      const Option& option = *std::ranges::max_element(all_options(), {}, matched);
      // -nproc_per_node is a missing dash, and not -np with a value.
      const std::string_view whole = word.substr(1, word.find('=') - 1);
      if (matched(option) == 0 || (whole != option.alias && find_option(whole))) reject_unknown(word);
      letters.remove_prefix(option.alias.size());
      const bool takes_rest = !option.is_switch() || letters.starts_with('=');
      options.push_back(with_value(option, takes_rest ? std::exchange(letters, "") : "", words));
    }
  }
  std::erase(options, "");
  return options;
}

CLI::Option* declare(CLI::App& app, const Option& option) {
  std::string names = "--" + std::string(option.name);
  if (option.has(Option::negatable)) names += ",!--no-" + std::string(option.name);
  CLI::Option* declared = option.is_switch() ? app.add_flag(std::move(names)) : app.add_option(std::move(names));
  return option.has(Option::repeatable) ? declared->take_all() : declared->take_last();
}

// CLI11 cannot be told of a name such as -np.
struct HelpFormatter : CLI::Formatter {
  std::string make_option_name(const CLI::Option* option, bool /*is_positional*/) const override {
    return find_option(option->get_single_name())->flags(",");
  }
};

}  // namespace

CommandLine parse_command_line(const std::vector<std::string>& words) {
  if (words.empty()) return {};
  std::span<const std::string> rest = std::span(words).subspan(1);
  CommandLine line{.launcher = words.front(), .options = take_options(rest), .arguments = {rest.begin(), rest.end()}};

  CLI::App app;
  app.set_help_flag();
  // Only what the line may name: declaring the whole table would slow every start of the launcher.
  std::vector<std::pair<const Option*, CLI::Option*>> declared;
  for (const Option& option : all_options()) {
    const auto names_it = [&](std::string_view word) { return word.substr(0, word.find('=')).ends_with(option.name); };
    if (std::ranges::any_of(line.options, names_it)) declared.emplace_back(&option, declare(app, option));
  }
  // CLI11 takes a value such as [[11]] for an escape of its own, unless something follows it.
  std::vector<std::string> reversed(line.options.rbegin(), line.options.rend());
  for (std::string& word : reversed) word += word.find('=') == std::string::npos ? "" : " ";
  app.parse(std::move(reversed));
  for (const auto& [option, parsed] : declared) {
    if (parsed->empty()) continue;
    for (std::string& value : parsed->reduced_results()) {
      if (!option->is_switch()) value.pop_back();
      line.settings.add(option->name, {std::move(value), fmt::format("--{}", option->name)});
    }
  }

  // As argparse does, this drops one -- before or after PROGRAM.
  std::vector<std::string>& command = line.arguments;
  if (const auto mark = std::ranges::find(command, "--"); mark != command.end() && mark - command.begin() < 2) {
    command.erase(mark);
  }
  if (command.empty()) return line;
  line.program = command.front();
  command.erase(command.begin());
  return line;
}

std::string describe_options() {
  CLI::App app;
  app.set_help_flag();
  for (const Option& option : all_options()) {
    declare(app, option)
        ->group(std::string(option.group))
        ->option_text(std::string(option.value))
        ->description(std::string(option.help));
  }
  HelpFormatter formatter;
  formatter.column_width(36);
  return formatter.make_groups(&app, CLI::AppFormatMode::Normal);
}

}  // namespace idistrun::cli
