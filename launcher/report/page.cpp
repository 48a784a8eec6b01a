#include "launcher/report/page.hpp"

#include <algorithm>

#include "launcher/report/goodput.hpp"
#include "launcher/report/style_sheet.hpp"
#include "launcher/report/wording.hpp"

namespace idistrun::report {
namespace {

constexpr std::size_t job_limit = 100;
constexpr std::size_t page_bar_budget = 40000;
constexpr const char* date_and_time = "%Y-%m-%d %H:%M:%S UTC";

struct Badge {
  std::string_view style;
  std::string name;
};

Badge badge_of(const History& job) {
  if (!job.verdict) return {"open", "No verdict"};
  const int code = job.verdict->code;
  if (code == 0) return {"good", "Succeeded"};
  if (job.verdict->cause.kind == LoggedCause::Kind::stopped) return {"halted", fmt::format("Stopped, code {}", code)};
  return {"bad", fmt::format("Failed, code {}", code)};
}

std::string job_name(const History& job) { return job.program.empty() ? "Job" : shortened(job.program, 200); }

Markup badge(const History& job) {
  const auto [style, name] = badge_of(job);
  return markup(R"(<span class="badge {}">{}</span>)", style, name);
}

Markup verdict_box(const History& job) {
  Markup content;
  if (!job.verdict) {
    content = markup(
        "<p>The logs end at {}. The job was still running, or its launchers were killed, or it went on without these "
        "nodes.</p>",
        utc_text(job.ended, date_and_time));
  } else if (job.verdict->text.empty()) {
    content = markup("<p>Every worker on every node returned 0.</p>");
  } else {
    const std::string_view text = job.verdict->text, lead = first_line(text);
    content = markup("<pre><b>{}</b>{}</pre>", lead, text.substr(lead.size()));
  }
  return markup(R"(<div class="verdict {}">{}</div>)", badge_of(job).style, content);
}

Markup figures(const History& job) {
  const auto figure = [](std::string_view name, const std::string& value, const std::string& detail = {}) {
    return markup("<div><dt>{}<dd>{} <small>{}</small></div>", name, value, detail);
  };
  const auto range = [&](int NodeAttempt::* field) {
    const auto [low, high] = std::ranges::minmax_element(
        job.generations, {}, [&](const GenerationHistory& each) { return each.first.*field; });
    const int least = low->first.*field, most = high->first.*field;
    return least == most ? std::to_string(most) : fmt::format("{}–{}", least, most);
  };
  const Seconds duration = job.ended - job.began, lost = job.lost();
  Markup all = figure(job.verdict ? "Duration" : "Logged so far", duration_text(duration));
  const std::size_t regroupings = job.count(GenerationHistory::Next::regrouping);
  all +=
      figure(regroupings > 0 ? "Time lost to restarts and regroupings" : "Time lost to restarts", duration_text(lost),
             lost > Seconds() && duration > Seconds() ? fmt::format("{:.1f}%", 100 * (lost / duration)) : "");
  all += figure("Restarts", std::to_string(job.count(GenerationHistory::Next::restart)));
  if (regroupings > 0) all += figure("Regroupings", std::to_string(regroupings));
  if (!job.generations.empty()) {
    all += figure("Nodes", range(&NodeAttempt::nodes));
    all += figure("Ranks", range(&NodeAttempt::world_size));
  }
  const auto percent = [](double part, double whole) {
    return fmt::format("{:.1f}%", whole > 0 ? std::clamp(100 * part / whole, 0.0, 100.0) : 0);
  };
  if (const auto goodput = goodput_of(job)) {
    all += figure("Useful time", percent(goodput->useful.count(), duration.count()), duration_text(goodput->useful));
    all += figure("Steps done again", std::to_string(goodput->redone), fmt::format("of {}", goodput->steps));
  } else if (lost > Seconds()) {
    all += figure("Useful time", percent((duration - lost).count(), duration.count()), "at most");
  }
  return markup(R"(<dl class="figures">{}</dl>)", all);
}

Markup notes(const std::vector<std::string>& texts) {
  Markup items;
  for (const std::string& text : texts) items += markup("<li>{}", text);
  return texts.empty() ? Markup() : markup(R"(<ul class="notes">{}</ul>)", items);
}

Markup section(const History& job, const std::string& anchor, std::size_t bar_budget) {
  return markup(R"(<section id="{}"><h2><bdi>{}</bdi> {}</h2>
<p class="hint">Launched {} with run id <bdi>{}</bdi></p>
{}
{}{}
<h3>Timeline</h3>{}
{}
{}
{}
{}{}</section>
)",
                anchor, job_name(job), badge(job), utc_text(job.began, date_and_time), shortened(job.run_id, 200),
                verdict_box(job), figures(job), notes(job.gaps), timeline(job, anchor, bar_budget), loss_table(job),
                generation_table(job, anchor), progress_table(job), node_table(job), message_table(job, anchor));
}

Markup index_row(const History& job, const std::string& anchor) {
  return markup(
      R"(<tr><th class="host"><a href="#{}">{}</a><td>{}<td data-name="Duration">{}<td data-name="Lost">{}<td>{})",
      anchor, job_name(job), utc_text(job.began, date_and_time), duration_text(job.ended - job.began),
      duration_text(job.lost()), badge(job));
}

}  // namespace

std::string page(const EventLog& log) {
  const std::vector<Launchers> jobs = sort_into_jobs(log.launchers());
  const std::size_t shown = std::min(jobs.size(), job_limit);
  std::vector<std::string> omissions = log.omissions();
  if (shown < jobs.size())
    omissions.push_back(fmt::format("Only the newest {} of {} jobs are shown.", shown, jobs.size()));

  std::string title = counted(jobs.size(), "job");
  std::vector<Markup> rows;
  Markup sections;
  for (std::size_t number = jobs.size(); number > jobs.size() - shown; --number) {
    const History job = history_of(jobs[number - 1]);
    const std::string anchor = fmt::format("job{}", number);
    if (jobs.size() == 1) title = fmt::format("{}: {}", job_name(job), badge_of(job).name);
    rows.push_back(index_row(job, anchor));
    sections += section(job, anchor, page_bar_budget / shown);
  }
  const Markup index = jobs.size() == 1 ? Markup()
                                        : markup(R"(<nav><h2>{}</h2>{}</nav>)", title,
                                                 table(markup("<th>Program<th>Launched<th>Duration<th>Lost<th>Outcome"),
                                                       shown, [&](std::size_t i) { return rows[i]; }));
  return markup(R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{} · idistrun</title>
<style>{}</style>
<main><h1>idistrun report</h1>{}{}
{}</main>
</html>
)",
                title, Markup{std::string(style_sheet)}, notes(omissions), index, sections)
      .html;
}

}  // namespace idistrun::report
