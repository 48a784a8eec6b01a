// What a launcher reads from its front, what the front reads back, and what a worker says over PMI.
#include "launcher/placement/frames.hpp"
#include "launcher/placement/input.hpp"
#include "launcher/placement/reports.hpp"
#include "rendezvous/store/pmi_protocol.hpp"
#include "tests/fuzz/input.hpp"

using namespace idistrun;

namespace {

std::pair<std::string, std::vector<placement::Report>> sifted(std::string_view input, std::size_t piece_size) {
  placement::ReportSieve sieve("#m");
  std::string plain;
  std::vector<placement::Report> reports;
  for (std::size_t at = 0; at < input.size(); at += piece_size)
    plain += sieve.sift(input.substr(at, piece_size), reports);
  return {plain, reports};
}

}  // namespace

void try_input(std::string_view input) {
  require(sifted(input, 1) == sifted(input, input.size()));
  const std::string reply = store::read_pmi(input.substr(0, input.find('\n')), {{2, 1}, "name"}).reply;
  require(reply.empty() || reply.find('\n') == reply.size() - 1);
  if (const auto intake = placement::decode_intake(std::string(input))) {
    require(placement::decode_intake(placement::encode(*intake)) == intake);
  }
  try {
    std::string bytes(input);
    while (const auto frame = placement::take_frame(bytes)) {
      if (frame->kind == placement::Frame::Kind::input) {
        require(frame->payload.ends_with(placement::decode_input(frame->payload).bytes));
        continue;
      }
      const std::string again = placement::encode(placement::decode_order(frame->payload));
      require(placement::encode(placement::decode_order(again)) == again);
    }
  } catch (const placement::BadFrame&) {
    return;
  }
}
