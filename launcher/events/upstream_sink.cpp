#include "launcher/events/upstream_sink.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "launcher/control/status.hpp"

namespace idistrun::events {

UpstreamSink::UpstreamSink(const job::JobSpec& spec, output::OutputSinks& sinks)
    : spec_(spec), address_(*spec.control), sinks_(sinks) {
  // So that the report at the end of stdout starts one of srun's pieces, and adds no newline to the workers' output.
  if (address_.is_under_srun) sinks.out().hold_open_line(control::srun_line_limit);
}

void UpstreamSink::take(const JobEvent& event) {
  const bool is_elastic = spec_.rendezvous.is_elastic;
  const auto here = [this](const std::string& text) { return "on " + spec_.hostname + ": " + text; };
  if (const auto* join = std::get_if<NodeJoined>(&event); join && is_elastic && join->node == spec_.hostname) {
    has_joined_ = true;
    coordinates_ = false;
    send(Kind::joined, {}, spec_.workers);
  } else if (join && is_elastic) {
    // Only the coordinator hears of other nodes' joining.
    if (!std::exchange(coordinates_, true)) send(Kind::coordinates);
  } else if (std::holds_alternative<GenerationStarted>(event)) {
    if (!std::exchange(has_started_, true)) send(Kind::started, spec_.rendezvous.run_id);
  } else if (const auto* end = std::get_if<Finished>(&event)) {
    const bool is_of_job = is_elastic ? has_joined_ && !end->node_only : has_started_;
    if (is_of_job && end->rank) send(Kind::culprit, {}, *end->rank);
    if (is_of_job) return send(Kind::verdict, end->text, end->code);
    const std::string text = here(end->text.empty() ? "its workers have ended" : end->text);
    send(has_started_ ? Kind::left : Kind::gave_up, text, end->code);
  } else if (const auto* loss = std::get_if<OutputLost>(&event)) {
    // Also after a failure, since a job that this node has left can still succeed.
    send(Kind::lost_output, OutputLost::verdict(here(loss->error)), loss->code);
  }
}

void UpstreamSink::send(Kind kind, const std::string& text, int code) {
  const std::string lines = control::encode({kind, address_.node, code, text}, address_.mark);
  // These are frequent, and would cut a worker's line each time. But srun keeps only short lines whole.
  constexpr std::array frequent{Kind::input_progress, Kind::event,  Kind::status_taken,
                                Kind::status_part,    Kind::status, Kind::tunnel};
  const bool is_frequent = std::ranges::count(frequent, kind) > 0;
  is_frequent && !address_.is_under_srun ? sinks_.err().insert(lines) : sinks_.err().interject(lines);
}

void UpstreamSink::send_status(int round, std::string_view answer) {
  // One byte too many tells the remote launcher that it is too large.
  answer = answer.substr(0, control::status_answer_limit + 1);
  for (; answer.size() > control::report_limit; answer.remove_prefix(control::report_limit))
    send(Kind::status_part, std::string(answer.substr(0, control::report_limit)), round);
  send(Kind::status, std::string(answer), round);
}

bool UpstreamSink::is_backed_up() { return sinks_.err().writer().is_full(control::status_answer_limit); }

void UpstreamSink::end_streams() {
  output::Console& out = sinks_.out();
  out.insert(control::encode({Kind::stream_end, address_.node, 0, out.take_open_line()}, address_.mark));
  send(Kind::stream_end);
}

}  // namespace idistrun::events
