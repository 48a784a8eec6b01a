// The only file that includes CLI11, which is slow to compile.
#include "launcher/cli/command_line.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <utility>

#include "launcher/cli/options.hpp"
#include "launcher/cli/spelling.hpp"

namespace idistrun::cli {
namespace {

CLI::Option* declare(CLI::App& group, const Option& option) {
  std::string names = "--" + std::string(option.name);
  if (option.has(Option::negatable)) names += ",!--no-" + std::string(option.name);
  CLI::Option* declared = option.is_switch() ? group.add_flag(std::move(names)) : group.add_option(std::move(names));
  return option.has(Option::repeatable) ? declared->take_all() : declared->take_last();
}

// Returns CLI11's options in the order of the table.
std::vector<CLI::Option*> declare_all(CLI::App& app) {
  app.set_help_flag();
  std::vector<CLI::Option*> declared;
  for (auto option = all_options().begin(); option != all_options().end();) {
    // CLI11 compares each new name with all that its parents have, so a group gets its parent only once it is full.
    const std::string title(option->group);
    const CLI::App_p group = std::make_shared<CLI::Option_group>("", title, nullptr);
    while (option != all_options().end() && option->group == title) declared.push_back(declare(*group, *option++));
    app.add_subcommand(group);
  }
  return declared;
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
  const std::vector<CLI::Option*> declared = declare_all(app);
  // CLI11 takes a value such as [[11]] for an escape of its own, unless something follows it.
  std::vector<std::string> reversed(line.options.rbegin(), line.options.rend());
  for (std::string& word : reversed) word += word.find('=') == std::string::npos ? "" : " ";
  app.parse(std::move(reversed));
  for (std::size_t i = 0; i < declared.size(); ++i) {
    if (declared[i]->empty()) continue;
    const Option& option = all_options()[i];
    for (std::string& value : declared[i]->reduced_results()) {
      if (!option.is_switch()) value.pop_back();
      line.settings.add(option.name, {std::move(value), fmt::format("--{}", option.name)});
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
  const Option* option = all_options().data();
  for (CLI::Option* declared : declare_all(app)) {
    declared->option_text(std::string(option->value))->description(std::string(option->help));
    ++option;
  }
  HelpFormatter formatter;
  formatter.column_width(36);
  std::string text;
  for (const CLI::App* group : std::as_const(app).get_subcommands({})) {
    text += formatter.make_group(group->get_group(), false, group->get_options());
  }
  return text;
}

}  // namespace idistrun::cli
