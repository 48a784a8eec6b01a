// The picture: a lane for the job and one for each node, placed in percent so that it fits any width.
#include <algorithm>
#include <array>
#include <cmath>

#include "launcher/report/page.hpp"
#include "launcher/report/wording.hpp"

namespace idistrun::report {
namespace {

constexpr std::size_t lane_limit = 1024;
constexpr std::size_t marks_with_room = 60;
constexpr std::size_t generations_with_room = 60;
constexpr std::size_t loss_buckets = 100;
constexpr double columns = 1000;  // finer than this, a screen shows no difference
constexpr double most_ticks = 8;
constexpr double day = 86400;

double tick_step(double span) {
  constexpr std::array steps{1.,   2.,    5.,    10.,   15.,    30.,    60.,    120., 300.,    600.,
                             900., 1800., 3600., 7200., 10800., 21600., 43200., day,  2 * day, 7 * day};
  const double least = span / most_ticks;
  if (const auto* step = std::ranges::lower_bound(steps, least); least > 0.5 && step != steps.end()) return *step;
  const double unit = least > day ? day : 1, power = unit * std::pow(10, std::floor(std::log10(least / unit)));
  return least <= 2 * power ? 2 * power : least <= 5 * power ? 5 * power : 10 * power;
}

class Timeline {
 public:
  Timeline(const History& job, std::string_view anchor, std::size_t bar_budget) : job_(job), anchor_(anchor) {
    for (const GenerationHistory& each : job.generations) most_ranks_ = std::max(most_ranks_, each.first.world_size);
    // With no verdict, the bars run on past the last event.
    span_ = std::max(job.ended - job.began, Seconds(0.001)) * (job.verdict ? 1 : 1.08);
    const auto lanes = static_cast<double>(std::min(job.nodes.size(), lane_limit));
    const bool has_room = job.generations.size() * job.nodes.size() <= bar_budget && !is_dense();
    least_gap_ = has_room ? Seconds::min() : span_ / std::clamp(static_cast<double>(bar_budget) / lanes, 1.0, columns);
  }

  Markup draw() const {
    std::vector<std::vector<const Incident*>> on_node(job_.nodes.size());
    std::map<std::string_view, std::vector<const Incident*>> rows;
    const bool is_crowded = job_.incidents.size() > marks_with_room;
    for (const Incident& each : job_.incidents) {
      rows[is_crowded ? cause_name(each.cause.kind) : "Events"].push_back(&each);
      if (each.node) on_node[*each.node].push_back(&each);
    }
    Markup head = lane("axis", goes_by_clock(job_) ? "UTC" : "", axis());
    for (const auto& [name, incidents] : rows) head += lane(is_crowded ? "crowded" : "events", name, marks(incidents));
    if (is_dense()) {
      head += lane("world", "Ranks", sizes());
      head += lane("world", "Time lost", losses());
    } else {
      head += lane("world", "Generations", generations());
    }

    std::vector<std::size_t> order = node_order(job_);
    order.resize(std::min(order.size(), lane_limit));
    Markup lanes;
    for (const std::size_t index : order) {
      Markup content = node_bars(job_.nodes[index]);
      content += marks(on_node[index]);
      lanes += lane("node", node_name(job_.nodes[index]), content);
    }
    if (order.size() < job_.nodes.size())
      lanes += markup("<p>{} with no more faults than these are not drawn.</p>",
                      counted(job_.nodes.size() - order.size(), "node"));
    return markup(R"(<div class="timeline" tabindex="0"><div class="head">{}</div>{}</div>{})", head, lanes, legend());
  }

 private:
  // A browser draws the thinnest bar a pixel wide, so many short losses would look like one long one.
  bool is_dense() const { return job_.generations.size() > generations_with_room; }

  double percent(Seconds time) const { return std::clamp((time - job_.began) / span_, 0.0, 1.0) * 100; }

  Markup extent(Seconds from, Seconds to) const {
    return markup("left:{:.2f}%;width:{:.2f}%", percent(from), std::max(percent(to) - percent(from), 0.0));
  }

  static Markup lane(std::string_view kind, std::string_view name, const Markup& content) {
    return markup(
        R"(<div class="lane {0}"><span class="name" title="{1}">{1}</span><div class="track">{2}</div></div>{3})", kind,
        name, content, "\n");
  }

  Markup axis() const {
    const double step = tick_step(span_.count()), start = job_.began.count();
    const bool by_clock = goes_by_clock(job_);
    const double first = by_clock ? std::ceil(start / step) * step - start : 0;
    Markup ticks;
    for (int i = 0; first + i * step < span_.count() * 0.94; ++i) {
      const Seconds offset(first + i * step), time = job_.began + offset;
      const Seconds round = std::chrono::round<std::chrono::seconds>(time);
      const char* pattern = std::fmod(round.count(), day) == 0 ? "%b %d" : "%H:%M";
      ticks += markup(R"(<span style="left:{:.2f}%">{}</span>)", percent(time),
                      by_clock ? utc_text(round, pattern) : duration_text(offset));
    }
    return ticks;
  }

  // Of those that would hide each other, only the first of a kind.
  Markup marks(const std::vector<const Incident*>& incidents) const {
    Markup all;
    std::set<std::pair<long, LoggedCause::Kind>> taken;
    for (const Incident* each : incidents) {
      if (!taken.emplace(std::lround(percent(each->time) / 100 * columns), each->cause.kind).second) continue;
      const std::string target =
          each->generation ? fmt::format("{}-g{}", anchor_, *each->generation) : fmt::format("{}-messages", anchor_);
      all += markup(R"(<a class="mark {}{}" style="left:{:.2f}%" href="#{}" title="{}: {}"></a>)",
                    cause_class(each->cause.kind), each->generation ? "" : " warned", percent(each->time), target,
                    moment_text(job_, each->time), shortened(first_line(each->text), 200));
    }
    return all;
  }

  Markup height(const GenerationHistory& generation) const {
    return markup(";height:{:.0f}%", 100.0 * generation.first.world_size / most_ranks_);
  }

  Markup generations() const {
    Markup bars;
    for (const GenerationHistory& each : job_.generations) {
      const int number = each.first.generation;
      const std::string ranks = counted(each.first.world_size, "rank");
      const double width = 2 * each.first.world_size < most_ranks_ ? 0 : percent(each.stopped) - percent(each.began);
      const Markup label = width > 9 ? markup("#{}<span>, {}</span>", number, ranks) : markup("#{}", number);
      bars += markup(
          R"(<a class="run" style="{0}{1}" href="#{2}-g{3}" title="Generation {3}: {4} on {5}, for {6}">{7}</a>)",
          extent(each.began, each.stopped), height(each), anchor_, number, ranks, counted(each.first.nodes, "node"),
          duration_text(each.stopped - each.began), width > 4 ? label : Markup());
      if (each.lost > Seconds()) {
        bars += markup(R"(<a class="down" style="{}" href="#{}-g{}" title="{} lost"></a>)",
                       extent(each.stopped, each.stopped + each.lost), anchor_, number, duration_text(each.lost));
      } else if (each.next_is == GenerationHistory::Next::not_logged) {
        bars += unknown(each.stopped, each.ended);
      } else if (each.next_is == GenerationHistory::Next::none && !job_.verdict) {
        bars += unknown(each.stopped, job_.began + span_, height(each));
      } else if (each.cause.is_fault()) {
        bars += markup(R"(<i class="last" style="{}{}" title="From the fault to the end"></i>)",
                       extent(each.stopped, each.ended), height(each));
      }
    }
    return bars;
  }

  // One bar for as long as the job keeps its size.
  Markup sizes() const {
    Markup bars;
    for (auto first = job_.generations.begin(); first != job_.generations.end();) {
      auto last = first;
      while (last->next_is != GenerationHistory::Next::not_logged && last + 1 != job_.generations.end() &&
             (last[1].first.world_size == first->first.world_size || last[1].ended - first->began < span_ / columns)) {
        ++last;
      }
      const bool is_cut = last->next_is == GenerationHistory::Next::not_logged;
      bars += markup(R"(<a class="run" style="{0}{1}" href="#{2}-g{3}" title="{4} from generation {3}"></a>)",
                     extent(first->began, is_cut ? last->stopped : last->ended), height(*first), anchor_,
                     first->first.generation, counted(first->first.world_size, "rank"));
      if (is_cut) bars += unknown(last->stopped, last->ended);
      if (last->is_running) bars += unknown(last->ended, job_.began + span_, height(*last));
      first = last + 1;
    }
    return bars;
  }

  // A histogram, as tall as its worst bucket.
  Markup losses() const {
    const Seconds bucket = span_ / loss_buckets;
    const auto start = [&](std::size_t index) { return job_.began + bucket * static_cast<double>(index); };
    std::array<Seconds, loss_buckets> lost{};
    for (const GenerationHistory& each : job_.generations) {
      for (std::size_t i = 0; i < lost.size(); ++i)
        lost[i] +=
            std::max(std::min(each.stopped + each.lost, start(i + 1)) - std::max(each.stopped, start(i)), Seconds());
    }
    const Seconds worst = std::ranges::max(lost);
    Markup bars;
    for (std::size_t i = 0; i < lost.size(); ++i) {
      if (lost[i] == Seconds()) continue;
      bars += markup(R"(<i class="down" style="{};height:{:.0f}%" title="{} of the {} from {}"></i>)",
                     extent(start(i), start(i + 1)), 100 * (lost[i] / worst), duration_text(lost[i]),
                     duration_text(bucket), moment_text(job_, start(i)));
    }
    return bars;
  }

  Markup unknown(Seconds from, Seconds to, const Markup& more_style = {}) const {
    return markup(R"(<i class="unknown" style="{}{}" title="Not in the logs"></i>)", extent(from, to), more_style);
  }

  Markup node_bars(const NodeHistory& node) const {
    if (node.launchers.empty()) return markup(R"(<span class="absent">no log</span>)");
    Markup bars;
    for (const LauncherRun* launcher : node.launchers) {
      bars += markup(R"(<i class="idle" style="{}"></i>)", extent(launcher->began, launcher->last_event));
      for (auto first = launcher->attempts.begin(); first != launcher->attempts.end();) {
        auto last = first;
        while (last + 1 != launcher->attempts.end() && last[1].began - end_of(*last) < least_gap_) ++last;
        const std::string title =
            first == last ? fmt::format("Generation {}: node {}, with {} from rank {}", first->generation,
                                        first->node_rank, counted(first->workers, "worker"), first->first_rank)
                          : fmt::format("Generations {} to {}", first->generation, last->generation);
        bars += markup(R"(<i class="run" style="{}" title="{}"></i>)", extent(first->began, end_of(*last)), title);
        if (last->running > 0 && job_.generation(last->generation).is_running)
          bars += unknown(job_.ended, job_.began + span_);
        first = last + 1;
      }
    }
    return bars;
  }

  // A node that dies logs no exits.
  Seconds end_of(const NodeAttempt& attempt) const {
    return attempt.running > 0 ? job_.generation(attempt.generation).stopped : attempt.last_exit;
  }

  Markup legend() const {
    const auto key = [](std::string_view kind, std::string_view name) {
      return markup(R"(<span class="label"><i class="key {}"></i>{}</span>)", kind, name);
    };
    Markup keys = key("run", "Workers running");
    keys += key("idle", "Launcher waiting");
    if (job_.lost() > Seconds()) keys += key("down", "Time lost");
    if (!job_.verdict || job_.count(GenerationHistory::Next::not_logged) > 0) keys += key("unknown", "Not in the logs");
    std::set<LoggedCause::Kind> kinds;
    for (const Incident& each : job_.incidents) {
      if (each.generation) kinds.insert(each.cause.kind);
    }
    for (const LoggedCause::Kind kind : kinds) keys += cause_label(kind);
    if (!std::ranges::all_of(job_.incidents, [](const Incident& each) { return each.generation.has_value(); }))
      keys += markup(R"(<span class="label"><i class="mark hang warned"></i>Hang report</span>)");
    return markup(R"(<p class="legend">{}</p>)", keys);
  }

  const History& job_;
  std::string_view anchor_;
  Seconds span_{};
  Seconds least_gap_{};
  int most_ranks_ = 1;
};

}  // namespace

Markup timeline(const History& job, std::string_view anchor, std::size_t bar_budget) {
  return Timeline(job, anchor, bar_budget).draw();
}

}  // namespace idistrun::report
