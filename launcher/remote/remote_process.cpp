#include "launcher/remote/remote_process.hpp"

#include <boost/asio/post.hpp>
#include <boost/asio/write.hpp>
#include <utility>

namespace idistrun::remote {

RemoteProcess::RemoteProcess(const Context& context, int number, process::Command command)
    : context_(context),
      number_(number),
      input_(context.executor),
      out_filter_(context.mark),
      err_filter_(context.mark) {
  process::Pipe in = process::open_pipe(), out = process::open_pipe(), err = process::open_pipe();
  command.input = in.read_end.get();
  command.output = out.write_end.get();
  command.error = err.write_end.get();
  pid_ = process::spawn(command);
  input_.assign(in.write_end.release());
  const auto relay = [&](process::Descriptor pipe, output::Console& console, auto filter) {
    auto made = std::make_shared<output::Relay>(
        context.executor, context.sinks, std::move(pipe),
        output::Relay::Plan{
            .console = &console, .prompts = context.prompts, .intercept = std::bind_front(filter, this)});
    made->start();
    return made;
  };
  out_ = relay(std::move(out.read_end), context.sinks.out(), &RemoteProcess::filter_output);
  err_ = relay(std::move(err.read_end), context.sinks.err(), &RemoteProcess::filter_errors);
}

void RemoteProcess::send_bytes(std::string bytes) {
  if (!input_.is_open()) return;
  outbox_.push_back(std::move(bytes));
  if (outbox_.size() == 1) write();
}

void RemoteProcess::send(const control::Frame& frame) {
  // Any bytes will do for a heartbeat, so they need not pile up behind a link that is down.
  if (frame.kind != control::Frame::Kind::heartbeat || outbox_.empty()) send_bytes(encode(frame));
}

void RemoteProcess::send_request(const job::LaunchRequest& request) {
  has_request_ = true;
  send({control::Frame::Kind::request, control::encode(request)});
}

void RemoteProcess::hang_up() {
  boost::system::error_code ignored;
  input_.close(ignored);
}

void RemoteProcess::finish() {
  hang_up();
  for (const auto& relay : {out_, err_}) relay->finish();
}

std::string RemoteProcess::filter_output(std::string_view bytes) {
  if (has_request_) return context_.is_srun ? take_reports(out_filter_, bytes) : std::string(bytes);
  constexpr std::size_t longest_early_line = 1024;
  for (const char c : bytes) {
    if (c != '\n') {
      if (early_line_.size() < longest_early_line) early_line_ += c;
      continue;
    }
    const std::string line = std::exchange(early_line_, {});
    if (line == control::wants_binary && !std::exchange(sent_binary_, true)) send_bytes(context_.binary.content);
    if (line.starts_with(control::is_ready) && !std::exchange(ready_, true)) {
      const auto facts = control::parse_facts(std::string_view(line).substr(control::is_ready.size()));
      boost::asio::post(context_.executor, [this, facts] { context_.ready(number_, facts); });
    }
  }
  return {};
}

std::string RemoteProcess::filter_errors(std::string_view bytes) {
  if (has_request_) return take_reports(err_filter_, bytes);
  early_errors_.add(bytes);
  return {};
}

std::string RemoteProcess::take_reports(control::ReportFilter& filter, std::string_view bytes) {
  std::vector<control::NodeReport> reports;
  std::string plain = filter.extract(bytes, reports);
  for (auto& report : reports) {
    if (report.kind == control::NodeReport::Kind::stream_end) plain += report.text;
    // After the bytes that came before it.
    boost::asio::post(context_.executor, [this, report = std::move(report)] { context_.report(number_, report); });
  }
  return plain;
}

void RemoteProcess::write() {
  boost::asio::async_write(input_, boost::asio::buffer(outbox_.front()),
                           [this](boost::system::error_code error, std::size_t /*size*/) {
                             if (error) return hang_up();
                             outbox_.pop_front();
                             if (!outbox_.empty()) write();
                           });
}

}  // namespace idistrun::remote
