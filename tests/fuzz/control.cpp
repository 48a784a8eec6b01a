// What a launcher reads from its remote launcher, what the remote launcher reads back, and what a worker says for MPI.
#include "launcher/control/frames.hpp"
#include "launcher/control/input.hpp"
#include "launcher/control/reports.hpp"
#include "launcher/control/status.hpp"
#include "launcher/pmix/messages.hpp"
#include "rendezvous/services/pmi/pmi_protocol.hpp"
#include "tests/fuzz/input.hpp"

using namespace idistrun;

namespace {

std::pair<std::string, std::vector<control::NodeReport>> filtered(std::string_view input, std::size_t piece_size) {
  control::ReportFilter filter("#m");
  std::string plain;
  std::vector<control::NodeReport> reports;
  for (std::size_t at = 0; at < input.size(); at += piece_size)
    plain += filter.extract(input.substr(at, piece_size), reports);
  return {plain, reports};
}

}  // namespace

void try_input(std::string_view input) {
  require(filtered(input, 1) == filtered(input, input.size()));
  const std::string reply = services::read_pmi(input.substr(0, input.find('\n')), {{2, 1}, "name"}).reply;
  require(reply.empty() || reply.find('\n') == reply.size() - 1);
  if (const auto greeting = pmix::read_greeting(input, "job"); greeting.state == pmix::Greeting::State::whole) {
    require(greeting.credential_offset + pmix::credential_size <= input.size());
  }
  if (const auto progress = control::decode_progress(std::string(input))) {
    require(control::decode_progress(control::encode(*progress)) == progress);
  }
  try {
    std::string bytes(input);
    while (const auto frame = control::take_frame(bytes)) {
      if (frame->kind == control::Frame::Kind::input) {
        require(frame->payload.ends_with(control::decode_input(frame->payload).bytes));
        continue;
      }
      if (frame->kind == control::Frame::Kind::status) {
        const control::StatusQuestion question = control::decode_question(frame->payload);
        require(control::decode_question(control::as_frame(question).payload) == question);
        continue;
      }
      const std::string again = control::encode(control::decode_request(frame->payload));
      require(control::encode(control::decode_request(again)) == again);
    }
  } catch (const control::BadFrame&) {
    return;
  }
}
