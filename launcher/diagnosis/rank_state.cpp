#include "launcher/diagnosis/rank_state.hpp"

#include <fmt/format.h>

namespace idistrun::diagnosis {

std::string describe(const Wait& wait) {
  std::string text = wait.operation;
  if (wait.number > 0) text += fmt::format(" #{}", wait.number);
  if (!wait.data.empty()) text += fmt::format(" ({})", wait.data);
  const std::string name = wait.group.substr(0, wait.group.rfind('@'));
  if (wait.number > 0 && name != "0") text += " of group " + name;
  return text;
}

}  // namespace idistrun::diagnosis
