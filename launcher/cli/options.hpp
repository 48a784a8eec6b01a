// The one table of options. The command line, PET_* variables, config files, --help, the man page and completions all
// read it.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace idistrun::cli {

struct Option {
  enum Trait : unsigned {
    from_variable = 1,  // PET_NAME sets it
    repeatable = 2,
    command_line_only = 4,
    negatable = 8,  // --no-NAME turns it off
    from_torchrun = 16,
    from_horovodrun = 32,  // implied by horovodrun's own two groups
  };

  std::string_view group;
  std::string_view name;   // with dashes; underscores are accepted too
  std::string_view value;  // its placeholder in --help; empty for a switch
  std::string_view help;
  unsigned traits = 0;
  std::string_view alias;       // after one dash
  std::string_view long_alias;  // after two
  std::string_view choices;     // words for its value, which shells offer and Settings::choice accepts

  bool is_switch() const { return value.empty(); }
  bool has(Trait trait) const { return (traits & trait) != 0; }
  std::string variable() const;
  std::string flags(std::string_view separator) const;  // such as "-m, --module"
};

std::span<const Option> all_options();

// By name in either spelling, without the leading dashes. Null if there is none.
const Option* find_option(std::string_view name);

// The names that start with `prefix`: those of torchrun's options if there are any, else horovodrun's, else ours. So an
// option that we add never changes what an abbreviation means under one of those tools.
std::vector<std::string_view> expand_abbreviation(std::string_view prefix);

// The name that the user most likely meant, or empty.
std::string_view nearest_option(std::string_view name);

std::string with_dashes(std::string_view name);
std::string with_underscores(std::string_view name);

}  // namespace idistrun::cli
