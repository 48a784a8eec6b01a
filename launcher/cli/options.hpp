// The one table of options. The command line, PET_* variables, config files, --help, the man page and completions all
// read it.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace idistrun::cli {

struct Option {
  enum Trait : unsigned {
    from_variable = 1,  // PET_NAME sets it, as under torchrun
    repeatable = 2,
    command_line_only = 4,
    from_torchrun = 8,   // although it has no variable
    negatable = 16,      // --no-NAME turns it off
    yields_prefix = 32,  // a shortened name that also fits an older option means that one
  };

  std::string_view group;
  std::string_view name;   // with dashes; underscores are accepted too
  std::string_view value;  // its placeholder in --help; empty for a switch
  std::string_view help;
  unsigned traits = 0;
  std::string_view alias;       // after one dash
  std::string_view long_alias;  // after two
  std::string_view choices;     // the words that shells offer for its value

  bool is_switch() const { return value.empty(); }
  bool has(Trait trait) const { return (traits & trait) != 0; }
  bool is_torchruns() const { return has(from_variable) || has(from_torchrun); }
  std::string variable() const;
};

std::span<const Option> all_options();

// By name in either spelling, without the leading dashes. Null if there is none.
const Option* find_option(std::string_view name);

// The name that the user most likely meant, or empty.
std::string_view nearest_option(std::string_view name);

std::string with_dashes(std::string_view name);
std::string with_underscores(std::string_view name);

}  // namespace idistrun::cli
