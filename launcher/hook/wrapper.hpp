// How a wrapper script uses PYTHONPATH. The Python hook sets that variable, which can change what such a script does.
#pragma once

#include <string_view>

namespace idistrun::hook {

enum class PathUse {
  plain,
  guards,  // adds a colon only if it is set, which the hook can undo
  tests,   // does something else if it is not, so the hook must keep out
};

inline PathUse use_of_python_path(std::string_view script) {
  constexpr std::string_view name = "PYTHONPATH";
  PathUse use = PathUse::plain;
  for (auto at = script.find(name); at != std::string_view::npos; at = script.find(name, at + 1)) {
    std::string_view before = script.substr(0, at), after = script.substr(at + name.size());
    if (before.ends_with("${")) {
      after.remove_prefix(after.starts_with(':') ? 1 : 0);
      if (after.starts_with('+')) use = PathUse::guards;
      if ((after.starts_with('-') || after.starts_with('=')) && !after.substr(1).starts_with('}'))
        return PathUse::tests;
    }
    before = before.substr(0, before.find_last_not_of("${\" ") + 1);
    if (before.ends_with(" -z") || before.ends_with(" -n") || before.ends_with(" -v")) return PathUse::tests;
  }
  return use;
}

}  // namespace idistrun::hook
