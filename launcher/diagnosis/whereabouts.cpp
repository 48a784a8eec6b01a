#include "launcher/diagnosis/whereabouts.hpp"

#include <fmt/format.h>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/diagnosis/stacks.hpp"

namespace idistrun::diagnosis {
namespace {

std::string own_whereabouts(const RankState& state) {
  const std::string who = fmt::format("rank {}", state.rank), place = place_in(state.said.stack);
  const std::string in_place =
      place.empty() ? "" : (state.has_current_stack ? ", in " : "; it was last seen in ") + place;
  switch (state.condition) {
    case Condition::unreachable:
      return fmt::format("{} is on node {}, which does not answer", who, state.node);
    case Condition::exited:
      return who + " has exited already";
    case Condition::stopped:
      return fmt::format("{} is stopped, as by SIGSTOP or a debugger{}; kill -CONT {} resumes it", who, in_place,
                         state.pid);
    case Condition::blocked_on_output:
      return fmt::format("{} is blocked on output{}; whatever reads the launcher's output has fallen behind", who,
                         in_place);
    case Condition::in_kernel:
      return fmt::format("{} is waiting for a disk, a file server or a driver{}", who, in_place);
    case Condition::running:
      break;
  }
  if (waits_for_threads(state.said.stack)) {
    return who + " has ended its script, but a thread keeps it alive";
  }
  if (!place.empty())
    return who + (state.has_current_stack ? " is in " : " does not answer; it was last seen in ") + place;
  return fmt::format("{} (pid {}) {}", who, state.pid,
                     state.inspected ? "does not tell where it is" : "has not loaded idist, or a Python with our hook");
}

}  // namespace

void add_handling(const RankState& state, std::vector<std::string>& lines) {
  if (!state.said.handling.empty())
    lines.push_back(fmt::format("rank {} came there while it handled {}", state.rank, state.said.handling));
}

std::vector<std::string> whereabouts(const RankState& state) {
  std::vector<std::string> lines{own_whereabouts(state)};
  add_handling(state, lines);
  if (const auto& sections = state.heartbeat.sections; !sections.empty()) {
    lines.push_back(
        fmt::format("it has been in section \"{}\" for {}", sections.back().name, time_text(sections.back().seconds)));
  }
  const membership::Loader& loader = state.said.loader;
  if (loader.pid == 0 || state.condition == Condition::exited) return lines;
  const std::string who = fmt::format("it waits for a batch from its DataLoader's worker (pid {})", loader.pid);
  lines.push_back(who + (loader.stack.empty() ? ", which does not answer, as when it waits for a disk"
                                              : ", which is in " + place_in(loader.stack)));
  for (const std::string& frame : inner_frames(loader.stack)) lines.push_back("    " + frame);
  return lines;
}

}  // namespace idistrun::diagnosis
