// The tables under a job's timeline.
#include <algorithm>
#include <map>

#include "launcher/report/page.hpp"
#include "launcher/report/wording.hpp"

namespace idistrun::report {
namespace {

using Next = GenerationHistory::Next;

constexpr std::size_t row_limit = 2000;
constexpr std::size_t text_limit = 8192;
constexpr std::size_t rows_unfolded = 12;
constexpr std::size_t hosts_named = 3;

// The lines after the first are a worker's last words, or a hung rank's place.
Markup words(std::string_view text, bool unfolded) {
  const std::string_view lead = first_line(text);
  if (lead.size() == text.size()) return markup("<samp>{}</samp>", shortened(text, text_limit));
  return markup("<details{}><summary><samp>{}</samp></summary><pre>{}</pre></details>", unfolded ? " open" : "",
                shortened(lead, text_limit), shortened(text.substr(lead.size() + 1), text_limit));
}

Markup ending(const History& job, const GenerationHistory& generation) {
  if (generation.next_is == Next::not_logged) return markup("Not in the logs");
  if (generation.next_is == Next::none) {
    if (!job.verdict) return markup("{}", generation.is_running ? "Running at the last event" : "Not in the logs");
    if (job.verdict->text.empty()) return markup("Every worker succeeded");
    return markup("{} <small>· the job ended</small>{}", cause_label(generation.cause.kind),
                  words(first_line(generation.reason), false));
  }
  return markup("{} <small>· {}</small>{}", cause_label(generation.cause.kind),
                generation.next_is == Next::restart ? "restart" : "regrouping",
                words(generation.reason, job.generations.size() <= rows_unfolded));
}

}  // namespace

Markup table(const Markup& headings, std::size_t count, const std::function<Markup(std::size_t)>& row) {
  Markup rows;
  for (std::size_t i = 0; i < count; ++i) {
    if (count > row_limit && i == row_limit / 2) {
      rows += markup(R"(<tr><td colspan="6" class="wide">{} left out)", counted(count - row_limit, "row"));
      i += count - row_limit;
    }
    rows += markup("{}\n", row(i));
  }
  return markup(R"(<div class="rows{}" tabindex="0"><table><thead><tr>{}<tbody>{}</table></div>)",
                count > rows_unfolded ? " long" : "", headings, rows);
}

Markup loss_table(const History& job) {
  struct LostTime {
    LoggedCause::Kind kind{};
    int times = 0;
    Seconds sum{}, longest{};
  };
  std::vector<LostTime> losses;
  for (const GenerationHistory& each : job.generations) {
    if (each.next_is != Next::restart && each.next_is != Next::regrouping) continue;
    const auto found = std::ranges::find(losses, each.cause.kind, &LostTime::kind);
    LostTime& loss = found == losses.end() ? losses.emplace_back(LostTime{each.cause.kind}) : *found;
    ++loss.times;
    loss.sum += each.lost;
    loss.longest = std::max(loss.longest, each.lost);
  }
  if (losses.empty()) return {};
  std::ranges::sort(losses, std::greater(), &LostTime::sum);
  const auto row = [&](std::size_t i) {
    const LostTime& loss = losses[i];
    return markup(R"(<tr><th>{}<td data-name="Times">{}<td data-name="Longest">{})"
                  R"(<td data-name="In all">{}<td class="wide"><i class="share" style="width:{:.1f}%"></i>)",
                  cause_label(loss.kind), loss.times, duration_text(loss.longest), duration_text(loss.sum),
                  loss.sum > Seconds() ? 100 * (loss.sum / job.lost()) : 0);
  };
  return markup(
      "<h3>Time lost, by cause</h3><p class=\"hint\">From a failure, or the start of a hang or a silence, until the "
      "next generation's workers had started. The time that they take to load, and to redo the work since their "
      "checkpoint, comes on top.</p>{}",
      table(markup(R"(<th>Cause<th>Times<th>Longest<th>In all<th class="wide">Share)"), losses.size(), row));
}

Markup generation_table(const History& job, std::string_view anchor) {
  if (job.generations.empty()) return {};
  const auto row = [&](std::size_t i) {
    const GenerationHistory& each = job.generations[i];
    return markup(R"(<tr id="{0}-g{1}"><th>{1}<td data-name="Began">{2}<td data-name="Size">{3}, {4})"
                  R"(<td data-name="Ran for">{5}<td data-name="Lost">{6}<td class="wide">{7})",
                  anchor, each.first.generation, moment_text(job, each.began), counted(each.first.nodes, "node"),
                  counted(each.first.world_size, "rank"), duration_text(each.stopped - each.began),
                  each.lost > Seconds() ? duration_text(each.lost) : "", ending(job, each));
  };
  return markup("<h3>Generations <small>{}</small></h3>{}", job.generations.size(),
                table(markup(R"(<th>#<th>Began<th>Size<th>Ran for<th>Lost<th class="wide">How it ended)"),
                      job.generations.size(), row));
}

Markup progress_table(const History& job) {
  std::map<int, const NodeAttempt*> first_nodes;  // that have logged any, by generation
  for (const NodeHistory& node : job.nodes) {
    for (const LauncherRun* launcher : node.launchers) {
      for (const NodeAttempt& attempt : launcher->attempts) {
        if (attempt.progress.empty()) continue;
        const NodeAttempt*& first = first_nodes[attempt.generation];
        if (!first || attempt.node_rank < first->node_rank) first = &attempt;
      }
    }
  }
  std::vector<const Progress*> entries;
  for (const auto& [_, attempt] : first_nodes) {
    for (const Progress& entry : attempt->progress) entries.push_back(&entry);
  }
  if (entries.empty()) return {};
  const auto row = [&](std::size_t i) {
    const Progress& entry = *entries[i];
    std::string numbers;
    for (const auto& [name, value] : entry.numbers) numbers += fmt::format("{}={:g} ", name, value);
    return markup(
        R"(<tr><th>{}<td data-name="Generation">{}<td data-name="Rank">{}<td data-name="Step">{})"
        R"(<td data-name="Rate">{}<td class="wide"><samp>{}</samp>)",
        moment_text(job, entry.time), entry.generation, entry.rank, entry.step ? std::to_string(*entry.step) : "",
        entry.steps_per_second ? diagnosis::rate_text(*entry.steps_per_second) : "", shortened(numbers, text_limit));
  };
  return markup(
      "<h3>Progress</h3>{}",
      table(markup(R"(<th>Time<th>Generation<th>Rank<th>Step<th>Rate<th class="wide">Numbers)"), entries.size(), row));
}

Markup node_table(const History& job) {
  const std::vector<std::size_t> order = node_order(job);
  const auto row = [&](std::size_t i) {
    const NodeHistory& node = job.nodes[order[i]];
    const Markup start = markup(R"(<tr><th class="host">{}<td data-name="Faults">{})", node_name(node), node.faults);
    if (node.launchers.empty()) return markup(R"({}<td colspan="4">no log)", start);
    std::size_t generations = 0;
    Seconds cpu_time{};
    std::int64_t memory = 0;
    for (const LauncherRun* launcher : node.launchers) {
      generations += launcher->attempts.size();
      for (const NodeAttempt& attempt : launcher->attempts) {
        cpu_time += attempt.cpu_time;
        memory = std::max(memory, attempt.peak_memory_bytes);
      }
    }
    // Only a worker's exit tells these.
    const auto if_known = [&](const std::string& text) { return memory > 0 ? text : ""; };
    return markup(R"({}<td data-name="Launches">{}<td data-name="Generations">{})"
                  R"(<td data-name="CPU time">{}<td data-name="Largest worker">{})",
                  start, node.launchers.size(), generations, if_known(duration_text(cpu_time)),
                  if_known(diagnosis::size_text(memory)));
  };
  return markup(
      "<h3>Nodes <small>{}</small></h3>{}", order.size(),
      table(markup("<th>Node<th>Faults<th>Launches<th>Generations<th>CPU time<th>Largest worker"), order.size(), row));
}

Markup message_table(const History& job, std::string_view anchor) {
  if (job.messages.empty()) return {};
  const auto row = [&](std::size_t i) {
    const MergedRemark& message = job.messages[i];
    std::string hosts;
    for (std::size_t at = 0; at < message.hosts.size() && message.hosts.size() <= hosts_named; ++at)
      hosts += (at == 0 ? "" : ", ") + shortened(message.hosts[at], 100);
    return markup(R"(<tr><th>{}<td class="host">{}<td class="wide">{}{})", moment_text(job, message.time),
                  hosts.empty() ? counted(message.hosts.size(), "node") : hosts,
                  message.code ? markup("Its launcher ended with code {}", *message.code) : Markup(),
                  words(message.text, job.messages.size() <= rows_unfolded));
  };
  return markup(R"(<h3 id="{}-messages">Warnings and signals <small>{}</small></h3>{})", anchor, job.messages.size(),
                table(markup(R"(<th>Time<th>From<th class="wide">Message)"), job.messages.size(), row));
}

}  // namespace idistrun::report
