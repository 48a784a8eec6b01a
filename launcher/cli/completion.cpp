// Each script completes options and their values up to PROGRAM, and file names from there on.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <functional>
#include <vector>

#include "launcher/cli/help.hpp"
#include "launcher/cli/options.hpp"
#include "launcher/cli/text.hpp"

namespace idistrun::cli {
namespace {

// The ways to write an option with dashes, its own name first.
std::vector<std::string> dashed_spellings(const Option& option) {
  std::vector<std::string> words{fmt::format("--{}", option.name)};
  if (option.has(Option::negatable)) words.push_back(fmt::format("--no-{}", option.name));
  if (!option.long_alias.empty()) words.push_back(fmt::format("--{}", option.long_alias));
  if (!option.alias.empty()) words.push_back(fmt::format("-{}", option.alias));
  return words;
}

std::vector<std::string> spellings(const Option& option) {
  std::vector<std::string> words = dashed_spellings(option);
  if (const auto other = with_underscores(option.name); other != option.name) words.push_back("--" + other);
  return words;
}

std::string spellings_where(const std::function<bool(const Option&)>& is_wanted, std::string_view separator) {
  std::vector<std::string> words;
  for (const Option& option : all_options()) {
    if (!is_wanted(option)) continue;
    for (std::string& word : spellings(option)) words.push_back(std::move(word));
  }
  return fmt::format("{}", fmt::join(words, separator));
}

bool takes_file(const Option& option) { return option.value == "FILE"; }
bool takes_folder(const Option& option) { return option.value == "DIR"; }

std::string with_backslashes(std::string_view text, std::string_view specials) {
  std::string escaped;
  for (const char letter : text) {
    if (specials.find(letter) != std::string_view::npos) escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

std::string bash_script() {
  std::string choices;
  for (const Option& option : all_options()) {
    if (option.choices.empty()) continue;
    choices += fmt::format("    {}) words='{}' ;;\n", fmt::join(spellings(option), "|"), option.choices);
  }
  return fmt::format(R"(_idistrun() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} option='' words='' i
  COMPREPLY=()
  for ((i = 1; i < COMP_CWORD; i++)); do
    case ${{COMP_WORDS[i]}} in
      --) return ;;
      -[!-]*[0-9]|{}) option='' ;;
      -*) option=${{COMP_WORDS[i]}} ;;
      [=:@]*) option=${{option:-more}} ;; # bash splits a value at these
      *) if [[ $option ]]; then option=''; else return 0; fi ;;
    esac
  done
  [[ $word != = ]] || word=''
  [[ $word != -* ]] || option=''
  case $option in
    '') if [[ $word == -* ]]; then words='{}'; else return 0; fi ;;
    {}) return ;;
    {}) compopt +o default -o dirnames 2>/dev/null; return 0 ;;
{}  esac
  compopt +o default 2>/dev/null
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}}
complete -o default -F _idistrun idistrun
)",
                     spellings_where(&Option::is_switch, "|"), spellings_where([](const Option&) { return true; }, " "),
                     spellings_where(takes_file, "|"), spellings_where(takes_folder, "|"), choices);
}

std::string zsh_value(const Option& option) {
  if (option.is_switch()) return "";
  std::string action = option.choices.empty() ? " " : fmt::format("({})", option.choices);
  if (takes_file(option)) action = "_files";
  if (takes_folder(option)) action = "_files -/";
  return fmt::format(":{}:{}", with_backslashes(option.value, ":"), action);
}

// Spellings with underscores are understood but not listed. The matcher completes them with dashes.
std::string zsh_script() {
  std::string lines;
  for (const Option& option : all_options()) {
    const std::string help = option.help.empty() ? "" : fmt::format("[{}]", with_backslashes(option.help, "\\[]"));
    for (const std::string& word : spellings(option)) {
      const char* joint = option.is_switch() ? "" : word.size() == 2 ? "+" : "=";
      const std::string spec =
          fmt::format("{}{}{}{}{}{}", word.find('_') == std::string::npos ? "" : "!",
                      option.has(Option::repeatable) ? "*" : "", word, joint, help, zsh_value(option));
      lines += fmt::format("    {} \\\n", shell_line({spec}));
    }
  }
  return fmt::format(R"(#compdef idistrun
_idistrun() {{
  _arguments -S -M 'm:_=- r:|-=* r:|=*' \
{}    '(-)1:program:_files' '(-)*::argument:_files'
}}
if [[ $funcstack[1] == _idistrun ]]; then _idistrun; else compdef _idistrun idistrun; fi
)",
                     lines);
}

std::string fish_value(const Option& option) {
  if (option.is_switch()) return "";
  if (takes_file(option)) return " -r -F";
  if (takes_folder(option)) return " -x -a '(__fish_complete_directories)'";
  return option.choices.empty() ? " -x" : fmt::format(" -x -a '{}'", option.choices);
}

// Spellings with underscores are offered once one has been typed.
std::string fish_script() {
  std::string lines;
  for (const Option& option : all_options()) {
    const std::string rest = fmt::format("{} -d '{}'\n", fish_value(option), with_backslashes(option.help, "\\'"));
    lines += "complete -c idistrun -n __idistrun_before_program";
    for (const std::string& word : dashed_spellings(option)) {
      const bool is_long = word.starts_with("--");
      lines += fmt::format(" -{} {}", is_long ? 'l' : word.size() == 2 ? 's' : 'o', word.substr(is_long ? 2 : 1));
    }
    lines += rest;
    if (const auto other = with_underscores(option.name); other != option.name) {
      lines += fmt::format("complete -c idistrun -n __idistrun_with_underscores -l {}{}", other, rest);
    }
  }
  return fmt::format(R"(function __idistrun_before_program
    set -l is_value false
    for word in (commandline -opc)[2..]
        if $is_value; or contains -- $word {}; or string match -q -- '-*=*' $word
            set is_value false
        else if test $word != --; and string match -q -- '-*' $word
            set is_value true
        else
            return 1
        end
    end
    return 0
end
function __idistrun_with_underscores
    string match -q -- '--*_*' (commandline -opc)[-1] (commandline -ct); and __idistrun_before_program
end
{})",
                     spellings_where(&Option::is_switch, " "), lines);
}

std::string tcsh_script() {
  std::vector<std::string> names;
  for (const Option& option : all_options()) {
    for (const std::string& word : spellings(option)) {
      if (word.starts_with("--")) names.push_back(word.substr(2));
    }
  }
  return fmt::format("complete idistrun 'c/--/({})/' 'p/*/f/'\n", fmt::join(names, " "));
}

}  // namespace

std::string completion_script(std::string_view shell) {
  return shell == "bash"   ? bash_script()
         : shell == "zsh"  ? zsh_script()
         : shell == "fish" ? fish_script()
                           : tcsh_script();
}

}  // namespace idistrun::cli
