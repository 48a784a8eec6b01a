#include "launcher/events/journal.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "launcher/diagnosis/json_text.hpp"
#include "launcher/diagnosis/quantities.hpp"
#include "launcher/events/ruling.hpp"
#include "launcher/output/message.hpp"
#include "runtime/base/signal_names.hpp"

namespace idistrun::events {

using Json = nlohmann::ordered_json;
using Kind = control::NodeReport::Kind;
using Verbosity = job::OutputSpec::Verbosity;

// A success is logged once its output has arrived, but a slow reader holds it back no longer than this.
constexpr std::chrono::seconds verdict_delay{1};

struct Journal::Fields {
  Fields(Json::initializer_list_t fields) : object(Json::object(fields)) {}
  Json object;
};

Journal::Journal(const job::JobSpec& spec, output::OutputSinks& sinks, int events)
    : spec_(spec), sinks_(sinks), record_alarm_(sinks.executor(), [this] { record_verdict(); }) {
  if (events >= 0) events_ = std::make_shared<output::Destination>(events, spec.output.events_file->value);
  if (spec.control && spec.control->is_under_srun) sinks.out().hold_open_line(control::srun_line_limit);
}

void Journal::detail(const std::string& text) {
  if (spec_.output.verbosity == Verbosity::verbose) say(text);
}

void Journal::inform(const std::string& text) {
  if (spec_.output.verbosity != Verbosity::quiet) say(text);
}

void Journal::warn(const std::string& text) {
  inform(text);
  record("warning", {{"text", text}});
}

void Journal::announce(const std::string& text) {
  if (spec_.output.verbosity != Verbosity::quiet) spec_.control ? report_upstream(Kind::of_job, text) : say(text);
  record("warning", {{"text", text}});
}

void Journal::launched() {
  record("launch", {{"program", spec_.program.name},
                    {"workers", spec_.workers},
                    {"min_nodes", spec_.rendezvous.min_nodes},
                    {"max_nodes", spec_.rendezvous.max_nodes}});
}

void Journal::joined(const std::string& host, int workers) {
  detail(fmt::format("{} joined with {}", host, diagnosis::counted(workers, "worker")));
  record("join", {{"node", host}, {"workers", workers}});
  if (!spec_.control || !spec_.rendezvous.is_elastic) return;
  // Only the coordinator hears of other nodes' joining.
  if (host == spec_.hostname) {
    joined_ = true;
    coordinates_ = false;
    report_upstream(Kind::joined, {}, spec_.workers);
  } else if (!std::exchange(coordinates_, true)) {
    report_upstream(Kind::coordinates);
  }
}

void Journal::generation_started(const membership::Start& start) {
  generation_ = start.generation;
  if (!std::exchange(started_, true) && spec_.control) report_upstream(Kind::started);
  if (start.is_regrouping) {
    announce(fmt::format("generation {} regroups with {}: {}", start.generation,
                         diagnosis::counted(start.node_count, "node"), start.reason));
  } else if (!start.reason.empty()) {
    announce(fmt::format("restart {} of {}: {}", start.restarts, start.max_restarts, start.reason));
  }
  detail(fmt::format("generation {}: this is node {} of {}, in a world of {}", start.generation, start.place.node_rank,
                     start.node_count, start.world_size));
  record("generation", {{"generation", start.generation},
                        {"restarts", start.restarts},
                        {"nodes", start.node_count},
                        {"world_size", start.world_size},
                        {"node_rank", start.place.node_rank},
                        {"first_rank", start.place.first_rank},
                        {"workers", start.place.workers},
                        {"coordinator", start.coordinator.host},
                        {"reason", start.reason}});
}

void Journal::worker_started(int rank, int pid) {
  detail(fmt::format("rank {} started as pid {}", rank, pid));
  record("start", {{"generation", generation_}, {"rank", rank}, {"pid", pid}});
}

void Journal::worker_ended(const diagnosis::Finding& finding, const process::Exit& exit) {
  detail(fmt::format("rank {} {}", finding.rank, finding.what.empty() ? "exited with code 0" : finding.what));
  record("exit", {{"generation", generation_},
                  {"rank", finding.rank},
                  {"pid", exit.pid},
                  {"code", exit.signal == 0 ? Json(exit.code) : Json()},
                  {"signal", exit.signal == 0 ? Json() : Json(idist::signal_name(exit.signal))},
                  {"cpu_seconds", exit.cpu_seconds},
                  {"peak_memory_bytes", exit.peak_memory_bytes}});
}

void Journal::signalled(int signal) {
  detail("received " + idist::signal_name(signal));
  record("signal", {{"signal", idist::signal_name(signal)}});
}

void Journal::took_input(const control::InputProgress& progress) {
  report_upstream(Kind::input_progress, control::encode(progress));
}

void Journal::parting() {
  const control::NodeReport end{Kind::stream_end, spec_.control->node, 0, sinks_.out().take_open_line()};
  sinks_.out().insert(control::encode(end, spec_.control->mark));
  report_upstream(Kind::stream_end);
}

void Journal::finished(const membership::Finish& result) {
  if (!spec_.control) {
    if (!result.verdict.empty()) say(result.verdict, true);
  } else if (spec_.rendezvous.is_elastic ? joined_ && !result.node_only : started_) {
    report_upstream(Kind::verdict, result.verdict, result.code);
  } else {
    const std::string text = result.verdict.empty() ? "its workers have ended" : result.verdict;
    report_upstream(started_ ? Kind::left : Kind::gave_up, fmt::format("on {}: {}", spec_.hostname, text), result.code);
  }
  if (result.code == 0) detail("every worker succeeded");
  unrecorded_ = result;
  result.code == 0 ? record_alarm_.set(std::chrono::steady_clock::now() + verdict_delay) : record_verdict();
}

void Journal::close(int code, std::function<void(int)> done) {
  sinks_.flush([this, code, done = std::move(done)] {
    const std::optional<output::OutputLoss> loss = sinks_.loss();
    if (loss) tell_of_loss(*loss, code == 0);
    record_verdict();
    sinks_.flush([done, code = loss && code == 0 ? loss->code : code] { done(code); });
  });
}

void Journal::tell_of_loss(const output::OutputLoss& loss, bool has_succeeded) {
  const auto verdict = [](const std::string& cause) {
    return "root cause: " + cause + "; the workers succeeded, but some of their output is lost";
  };
  // A job that this node has left can still succeed.
  if (spec_.control) {
    report_upstream(Kind::lost_output, verdict(fmt::format("on {}: {}", spec_.hostname, loss.cause)), loss.code);
  }
  if (!has_succeeded) return inform("some output is lost: " + loss.cause);
  if (!spec_.control) say(verdict(loss.cause), true);
  if (!unrecorded_) return record("lost_output", {{"code", loss.code}, {"text", verdict(loss.cause)}});
  unrecorded_ = {.code = loss.code, .verdict = verdict(loss.cause)};
}

void Journal::record_verdict() {
  if (!unrecorded_) return;
  const membership::Finish result = *std::exchange(unrecorded_, std::nullopt);
  const Blame blame = blame_in(result);
  record("verdict", {{"code", result.code},
                     {"text", result.verdict},
                     {"node", blame.host.empty() ? Json() : Json(blame.host)},
                     {"rank", blame.rank ? Json(*blame.rank) : Json()}});
}

void Journal::say(const std::string& text, bool highlight) {
  if (spec_.control) return report_upstream(Kind::of_node, spec_.hostname + ": " + text);
  const auto terminal = cli::variable_setting(spec_.environment, "TERM");
  const bool colour = highlight && sinks_.err().is_terminal() && terminal && terminal->value != "dumb" &&
                      !cli::variable_setting(spec_.environment, "NO_COLOR");
  sinks_.err().interject(output::message_lines(text, colour));
}

void Journal::report_upstream(Kind kind, const std::string& text, int code) {
  const std::string lines = control::encode({kind, spec_.control->node, code, text}, spec_.control->mark);
  // These are frequent, and would cut a worker's line each time. But srun keeps only short lines whole.
  kind == Kind::input_progress && !spec_.control->is_under_srun ? sinks_.err().insert(lines)
                                                                : sinks_.err().interject(lines);
}

void Journal::record(const char* event, const Fields& fields) {
  if (!events_) return;
  const auto time = std::chrono::floor<std::chrono::microseconds>(std::chrono::system_clock::now().time_since_epoch());
  Json line{{"version", event_format_version},
            {"time", std::chrono::duration<double>(time).count()},
            {"event", event},
            {"host", spec_.hostname},
            {"run_id", spec_.rendezvous.run_id}};
  line.update(fields.object);
  sinks_.events().write(events_, diagnosis::json_text(line) + "\n");
}

}  // namespace idistrun::events
