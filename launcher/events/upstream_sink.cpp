#include "launcher/events/upstream_sink.hpp"

#include <utility>

namespace idistrun::events {

UpstreamSink::UpstreamSink(const job::JobSpec& spec, output::OutputSinks& sinks)
    : spec_(spec), address_(*spec.control), sinks_(sinks) {
  // So that the report at the end of stdout starts one of srun's pieces, and adds no newline to the workers' output.
  if (address_.is_under_srun) sinks.out().hold_open_line(control::srun_line_limit);
}

void UpstreamSink::take(const JobEvent& event) {
  std::visit([this](const auto& each) { this->on(each); }, event);
}

void UpstreamSink::send(Kind kind, const std::string& text, int code) {
  const std::string lines = control::encode({kind, address_.node, code, text}, address_.mark);
  // These are frequent, and would cut a worker's line each time. But srun keeps only short lines whole.
  kind == Kind::input_progress && !address_.is_under_srun ? sinks_.err().insert(lines) : sinks_.err().interject(lines);
}

void UpstreamSink::end_streams() {
  output::Console& out = sinks_.out();
  out.insert(control::encode({Kind::stream_end, address_.node, 0, out.take_open_line()}, address_.mark));
  send(Kind::stream_end);
}

// Only the coordinator hears of other nodes' joining.
void UpstreamSink::on(const NodeJoined& event) {
  if (!spec_.rendezvous.is_elastic) return;
  if (event.node == spec_.hostname) {
    has_joined_ = true;
    coordinates_ = false;
    send(Kind::joined, {}, spec_.workers);
  } else if (!std::exchange(coordinates_, true)) {
    send(Kind::coordinates);
  }
}

void UpstreamSink::on(const GenerationStarted& /*event*/) {
  if (!std::exchange(has_started_, true)) send(Kind::started);
}

void UpstreamSink::on(const Finished& event) {
  const bool is_of_job = spec_.rendezvous.is_elastic ? has_joined_ && !event.node_only : has_started_;
  if (is_of_job) return send(Kind::verdict, event.text, event.code);
  const std::string text = event.text.empty() ? "its workers have ended" : event.text;
  send(has_started_ ? Kind::left : Kind::gave_up, "on " + spec_.hostname + ": " + text, event.code);
}

// Also after a failure, since a job that this node has left can still succeed.
void UpstreamSink::on(const OutputLost& event) {
  send(Kind::lost_output, OutputLost::verdict("on " + spec_.hostname + ": " + event.error), event.code);
}

}  // namespace idistrun::events
