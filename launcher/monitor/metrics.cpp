#include "launcher/monitor/metrics.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/describe/enum_to_string.hpp>
#include <cmath>
#include <cstdlib>
#include <set>
#include <utility>

#include "rendezvous/protocol/json.hpp"

namespace idistrun::monitor {
namespace {

using Kind = events::LoggedCause::Kind;

// Prometheus drops the whole page for one byte that is not UTF-8.
std::string label_value(const std::string& text) {
  std::string escaped;
  const std::string valid = nlohmann::json::parse(membership::wire::json_text(nlohmann::json(text)));
  for (const char letter : valid) {
    if (letter == '\\' || letter == '"' || letter == '\n') escaped += '\\';
    escaped += letter == '\n' ? 'n' : letter;
  }
  return escaped;
}

std::string number_text(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "+Inf" : "-Inf";
  return fmt::to_string(value);
}

class Page {
 public:
  // The samples that follow are of this metric. It is left out if there are none.
  void begin(std::string_view name, std::string_view help) {
    name_ = fmt::format("idistrun_{}", name);
    heading_ =
        fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name_, help, name.ends_with("_total") ? "counter" : "gauge");
  }
  void add(double value, const std::string& labels = {}) {
    text_ += fmt::format("{}{}{} {}\n", std::exchange(heading_, {}), name_, labels.empty() ? "" : "{" + labels + "}",
                         number_text(value));
  }
  void single(std::string_view name, std::string_view help, double value) {
    begin(name, help);
    add(value);
  }
  // With zeros, so that Prometheus sees the first of a kind as a rise.
  void add_by_cause(const std::map<Kind, int>& counts, std::initializer_list<Kind> kinds) {
    for (const Kind kind : kinds)
      add(counts.contains(kind) ? counts.at(kind) : 0,
          fmt::format(R"(cause="{}")", boost::describe::enum_to_string(kind, "")));
  }
  const std::string& text() const { return text_; }

 private:
  std::string text_, name_, heading_;
};

void add_ranks(Page& page, const std::vector<diagnosis::Heartbeat>& heartbeats, int first_rank) {
  const auto each_rank = [&](std::string_view name, std::string_view help, const auto& add) {
    page.begin(name, help);
    for (int local_rank = 0; local_rank < std::ssize(heartbeats); ++local_rank)
      add(heartbeats[local_rank], fmt::format(R"(rank="{}")", first_rank + local_rank));
  };
  const auto field = [&](auto member) {
    return [&page, member](const diagnosis::Heartbeat& beat, const std::string& rank) {
      if (beat.*member) page.add(static_cast<double>(*(beat.*member)), rank);
    };
  };
  each_rank("rank_step", "The last step that a rank has told.", field(&diagnosis::Heartbeat::step));
  each_rank("rank_steps_per_second", "A rank's recent pace.", field(&diagnosis::Heartbeat::rate));
  each_rank("rank_silence_seconds", "For how long a rank has sent no heartbeat and waited for no other.",
            field(&diagnosis::Heartbeat::silence));
  each_rank("rank_value", "A number that a rank has given to heartbeat().",
            [&](const diagnosis::Heartbeat& beat, const std::string& rank) {
              std::set<std::string> names;  // long ones are cut, and may then be equal
              for (const auto& number : beat.numbers) {
                const auto [name, is_new] = names.insert(label_value(number.name));
                if (is_new)
                  page.add(std::strtod(number.value.c_str(), nullptr), fmt::format(R"({},name="{}")", rank, *name));
              }
            });
}

}  // namespace

void Metrics::take(const events::JobEvent& event, double now) {
  if (std::holds_alternative<events::Launched>(event)) {
    launched_ = now;
  } else if (const auto* generation = std::get_if<events::GenerationStarted>(&event)) {
    layout_ = *generation;
    generation_began_ = now;
    if (!generation->reason.empty()) ++endings_[generation->cause.kind];
  } else if (std::holds_alternative<events::WorkerStarted>(event)) {
    ++running_;
  } else if (const auto* exit = std::get_if<events::WorkerExited>(&event)) {
    running_ = std::max(running_ - 1, 0);
    ++(exit->code == 0 ? succeeded_ : failed_);
  } else if (const auto* warning = std::get_if<events::Warned>(&event); warning && !warning->announces_generation) {
    const Kind kind = warning->cause.kind;
    ++warnings_[kind == Kind::hang || kind == Kind::node_lost || kind == Kind::straggler ? kind : Kind::other];
  } else if (std::holds_alternative<events::Finished>(event)) {
    has_ended_ = true;
  }
}

std::string Metrics::text(const std::vector<diagnosis::Heartbeat>& heartbeats) const {
  using enum Kind;
  Page page;
  page.single("start_time_seconds", "When this launcher started, since 1970.", launched_);
  page.single("workers_running", "The workers that run on this node.", running_);
  page.begin("worker_exits_total", "The workers that have ended on this node, stopped ones included.");
  page.add(succeeded_, R"(outcome="success")");
  page.add(failed_, R"(outcome="failure")");
  page.begin("interruptions_total", "The restarts and regroupings in which this node got workers.");
  page.add_by_cause(endings_, {worker_failed, hang, node_lost, node_left, node_joined, straggler, other});
  page.begin("warnings_total", "The warnings that this launcher has given.");
  page.add_by_cause(warnings_, {hang, node_lost, straggler, other});
  if (!layout_) return page.text();
  page.single("generation", "The last generation that this node has had a place in.", layout_->generation);
  page.single("generation_start_time_seconds", "When that began, since 1970.", generation_began_);
  page.single("restarts_total", "The restarts that the job had used up by then.", layout_->restarts);
  page.single("nodes", "The nodes of that generation.", layout_->nodes);
  page.single("world_size", "The ranks of that generation.", layout_->world_size);
  page.single("node_rank", "This node's rank in it.", layout_->node_rank);
  if (has_workers()) add_ranks(page, heartbeats, layout_->first_rank);
  return page.text();
}

}  // namespace idistrun::monitor
