#include "launcher/cli/command_line.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <span>

#include "launcher/cli/options.hpp"

namespace idistrun::cli {
namespace {

// Not unless it starts with a dash and then a letter or another dash: "-1" and "-" are values, and so is "-- a b".
bool looks_like_option(std::string_view word) {
  const std::size_t blank = word.find(' ');
  if (word.starts_with("--") && blank < word.find('=')) return false;
  return word.size() > 1 && word[0] == '-' && (word[1] == '-' || std::isalpha(static_cast<unsigned char>(word[1])));
}

[[noreturn]] void reject_unknown(std::string_view word) {
  const auto name = word.substr(0, word.find('='));
  const auto bare = name.substr(std::min(name.find_first_not_of('-'), name.size()));
  const auto nearest = bare == "n" ? "num-proc" : nearest_option(bare);  // as mpiexec has it
  throw UsageError(fmt::format("unknown option {}; {}", shell_line({std::string(name)}),
                               nearest.empty() ? "see --help" : fmt::format("did you mean --{}?", nearest)));
}

const Option& resolve_long(std::string_view word) {
  const std::string name = with_dashes(word.substr(2, word.find('=') - 2));
  if (const Option* exact = find_option(name)) return *exact;
  std::vector<const Option*> matches;
  for (const Option& option : all_options()) {
    if (!name.empty() && option.name.starts_with(name)) matches.push_back(&option);
  }
  // A prefix that is unambiguous under torchrun must not turn ambiguous through an option of ours.
  const auto is_ours = [](const Option* option) { return !option->is_torchruns(); };
  if (!std::ranges::all_of(matches, is_ours)) std::erase_if(matches, is_ours);
  const auto yields = [](const Option* option) { return option->has(Option::yields_prefix); };
  if (!std::ranges::all_of(matches, yields)) std::erase_if(matches, yields);
  if (matches.empty()) reject_unknown(word);
  if (matches.size() == 1) return *matches.front();
  std::vector<std::string_view> names;
  std::ranges::transform(matches, std::back_inserter(names), &Option::name);
  throw UsageError(fmt::format("--{} is ambiguous: it could be --{}", name, fmt::join(names, " or --")));
}

// torchrun reads its options with Python's argparse. This rewrites that dialect (two spellings, prefixes, -t=3, empty
// values) into the one form that CLI11 reads the same way, and finds where the options end.
class Dialect {
 public:
  explicit Dialect(std::span<const std::string> words) : rest_(words) {
    while (!rest_.empty() && rest_.front() != "--" && looks_like_option(rest_.front())) {
      const std::string& word = take();
      word.starts_with("--") ? read_long(word) : read_short(word);
    }
  }

  const std::vector<std::string>& options() const { return options_; }
  std::span<const std::string> rest() const { return rest_; }

 private:
  const std::string& take() {
    const std::string& word = rest_.front();
    rest_ = rest_.subspan(1);
    return word;
  }

  void read_long(std::string_view word) {
    const auto equals = word.find('=');
    if (const std::string name = with_dashes(word); name.starts_with("--no-")) {
      const Option* option = find_option(name.substr(name.find('-', 2) + 1));
      if (option && option->has(Option::negatable)) return options_.push_back(fmt::format("--{}=false", option->name));
    }
    emit(resolve_long(word), equals == std::string_view::npos ? "" : word.substr(equals));
  }

  void read_short(std::string_view word) {
    for (std::string_view letters = word.substr(1); !letters.empty();) {
      const auto matched = [&](const Option& o) { return letters.starts_with(o.alias) ? o.alias.size() : 0; };
      const auto option = std::ranges::max_element(all_options(), {}, matched);
      // -nproc_per_node is a missing dash, and not -np with a value.
      const std::string_view whole = word.substr(1, word.find('=') - 1);
      if (matched(*option) == 0 || (whole != option->alias && find_option(whole))) reject_unknown(word);
      letters.remove_prefix(option->alias.size());
      if (!option->is_switch() || letters.starts_with('=')) return emit(*option, letters);
      emit(*option, "");
    }
  }

  // `attached` is what followed the name within its word.
  void emit(const Option& option, std::string_view attached) {
    if (option.is_switch()) {
      if (!attached.empty()) throw UsageError(fmt::format("--{} takes no value", option.name));
      options_.push_back(fmt::format("--{}", option.name));
      return;
    }
    const bool takes_options = option.name.ends_with("-args");
    if (attached.empty() && (rest_.empty() || (looks_like_option(rest_.front()) && !takes_options))) {
      throw UsageError(fmt::format("--{0} needs a value: --{0} {1}", option.name, option.value));
    }
    std::string value(attached.empty() ? std::string_view(take()) : attached.substr(attached.starts_with('=') ? 1 : 0));
    const bool takes_two = option.value.find(' ') != std::string_view::npos;
    if (takes_two && attached.empty() && !rest_.empty() && parse_duration(rest_.front())) value += " " + take();
    // Without this one, the logs after it would be run as PROGRAM.
    if (value.empty() && option.name == "report")
      throw UsageError("--report needs an event log, but its value is empty");
    // An unset variable must not stand for another secret.
    if (value.empty() && option.name == "secret-file")
      throw UsageError("--secret-file needs a file, but its value is empty");
    if (!value.empty()) options_.push_back(fmt::format("--{}={}", option.name, value));
  }

  std::span<const std::string> rest_;
  std::vector<std::string> options_;
};

// Only those that are given, since CLI11 compares each new option with all the others.
void declare_options(CLI::App& app, const std::vector<std::string>& given, Settings& settings) {
  app.set_help_flag();
  for (const Option& option : all_options()) {
    const auto is_it = [&](std::string_view word) { return word.substr(2, word.find('=') - 2) == option.name; };
    if (std::ranges::none_of(given, is_it)) continue;
    const std::string flag = fmt::format("--{}", option.name);
    CLI::Option* declared = (option.is_switch() ? app.add_flag(flag) : app.add_option(flag))->take_all();
    declared->each([&settings, &option, flag](const std::string& value) { settings.add(option.name, {value, flag}); });
  }
}

}  // namespace

CommandLine parse_command_line(const std::vector<std::string>& words) {
  if (words.empty()) return {};
  const Dialect dialect{std::span(words).subspan(1)};
  CommandLine line{.launcher = words.front(), .options = dialect.options()};
  CLI::App app;
  declare_options(app, line.options, line.settings);
  try {
    app.parse(std::vector(line.options.rbegin(), line.options.rend()));
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }

  std::vector<std::string> rest(dialect.rest().begin(), dialect.rest().end());
  for (std::size_t i = 0; i < 2 && i < rest.size(); ++i) {
    if (rest[i] != "--") continue;
    rest.erase(rest.begin() + static_cast<std::ptrdiff_t>(i));
    break;
  }
  if (!rest.empty()) {
    line.program = rest.front();
    line.arguments.assign(rest.begin() + 1, rest.end());
  }
  return line;
}

}  // namespace idistrun::cli
