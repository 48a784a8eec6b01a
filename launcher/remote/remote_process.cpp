#include "launcher/remote/remote_process.hpp"

#include <boost/asio/post.hpp>
#include <boost/asio/write.hpp>
#include <utility>

namespace idistrun::remote {

RemoteProcess::RemoteProcess(const Context& site, int number, process::Command command)
    : site_(site), number_(number), input_(site.executor), out_sieve_(site.mark), err_sieve_(site.mark) {
  process::Pipe in = process::open_pipe(), out = process::open_pipe(), err = process::open_pipe();
  command.input = in.read_end.get();
  command.output = out.write_end.get();
  command.error = err.write_end.get();
  pid_ = process::spawn(command);
  input_.assign(in.write_end.release());
  const auto relay = [&](process::Descriptor pipe, output::Console& console, auto sift) {
    auto made = std::make_shared<output::Relay>(
        site.executor, site.sinks, std::move(pipe),
        output::Relay::Plan{.console = &console, .prompts = site.prompts, .sift = std::bind_front(sift, this)});
    made->start();
    return made;
  };
  out_ = relay(std::move(out.read_end), site.sinks.out(), &RemoteProcess::sift_output);
  err_ = relay(std::move(err.read_end), site.sinks.err(), &RemoteProcess::sift_errors);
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
  instructed_ = true;
  send({control::Frame::Kind::request, control::encode(request)});
}

void RemoteProcess::hang_up() {
  boost::system::error_code ignored;
  input_.close(ignored);
}

void RemoteProcess::finish() {
  hang_up();
  for (const auto& relay : {out_, err_}) {
    relay->drain();
    relay->close();
  }
}

std::string RemoteProcess::sift_output(std::string_view bytes) {
  if (instructed_) return site_.is_srun ? take_reports(out_sieve_, bytes) : std::string(bytes);
  constexpr std::size_t longest_early_line = 1024;
  for (const char c : bytes) {
    if (c != '\n') {
      if (early_line_.size() < longest_early_line) early_line_ += c;
      continue;
    }
    const std::string line = std::exchange(early_line_, {});
    if (line == control::wants_binary && !std::exchange(sent_binary_, true)) send_bytes(site_.binary.content);
    if (line.starts_with(control::is_ready) && !std::exchange(ready_, true)) {
      const auto whereabouts = control::parse_whereabouts(std::string_view(line).substr(control::is_ready.size()));
      boost::asio::post(site_.executor, [this, whereabouts] { site_.ready(number_, whereabouts); });
    }
  }
  return {};
}

std::string RemoteProcess::sift_errors(std::string_view bytes) {
  if (instructed_) return take_reports(err_sieve_, bytes);
  early_errors_.add(bytes);
  return {};
}

std::string RemoteProcess::take_reports(control::ReportSieve& sieve, std::string_view bytes) {
  std::vector<control::Report> reports;
  std::string plain = sieve.sift(bytes, reports);
  for (auto& report : reports) {
    if (report.kind == control::Report::Kind::stream_end) plain += report.text;
    // After the bytes that came before it.
    boost::asio::post(site_.executor, [this, report = std::move(report)] { site_.report(number_, report); });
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
