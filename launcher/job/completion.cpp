#include "launcher/job/completion.hpp"

#include <fmt/format.h>

#include "launcher/job/options.hpp"

namespace idistrun::job {
namespace {

std::string spellings(std::string_view lead) {
  std::string words;
  for (const Option& option : all_options()) {
    words += fmt::format(" {}{}", lead, option.name);
    if (const auto other = with_underscores(option.name); other != option.name) {
      words += fmt::format(" {}{}", lead, other);
    }
  }
  return words.substr(1);
}

}  // namespace

std::string completion_script(const Setting& shell) {
  if (shell.value == "bash") {
    return fmt::format(R"(_idistrun() {{
  local word=${{COMP_WORDS[COMP_CWORD]}}
  if [[ $word == -* ]]; then mapfile -t COMPREPLY < <(compgen -W '{}' -- "$word"); fi
}}
complete -o default -F _idistrun idistrun
)",
                       spellings("--"));
  }
  if (shell.value == "zsh") {
    return fmt::format(R"(#compdef idistrun
_idistrun() {{
  if [[ $PREFIX == -* ]]; then compadd -- {}; else _files; fi
}}
if [[ $funcstack[1] == _idistrun ]]; then _idistrun; else compdef _idistrun idistrun; fi
)",
                       spellings("--"));
  }
  if (shell.value == "tcsh") return fmt::format("complete idistrun 'c/--/({})/' 'p/*/f/'\n", spellings(""));
  shell.reject("expected one of bash, zsh, tcsh");
}

}  // namespace idistrun::job
