// The input is tried as everything that a worker or another node can make the launcher read.
#include "launcher/diagnosis/verdict.hpp"
#include "launcher/output/line_merger.hpp"
#include "launcher/output/message.hpp"
#include "launcher/report/page.hpp"
#include "tests/fuzz/input.hpp"

using namespace idistrun;

namespace {

void try_report(const std::string& text) {
  diagnosis::Evidence evidence;
  evidence.add(diagnosis::examine({.exit_code = 1, .at_exit = {text, text, text}}));
  const diagnosis::Verdict verdict = diagnosis::decide({.nodes = {diagnosis::decode(encode(evidence))}});
  require(verdict.exit_code == 1 && output::message_lines(verdict.text).find('\x1b') == std::string::npos);
  diagnosis::decide({.nodes = {diagnosis::decode(text)}});
}

void try_merging(std::string_view input, bool terminal) {
  output::LineMerger merger(terminal);
  output::LineMerger::Time now;
  std::string out;
  const auto source = merger.open(true);
  for (std::size_t at = 0; at < input.size(); at += 7) {
    merger.add(source, input.substr(at, 7), now, out);
    merger.tick(now += std::chrono::milliseconds(input[at] & 127), out);
  }
  merger.close(source, now, out);
  require(out == input);
}

void try_page(std::string_view input) {
  report::EventLog log;
  try {
    log.begin_file("events");
    log.add(input.substr(0, input.size() / 2));
    log.add(input.substr(input.size() / 2));
    log.end_file();
    // The seed's texts are full of this tag, which the page has no use for.
    require(report::page(log).find("<x") == std::string::npos);
  } catch (const report::BadLog&) {
    return;
  }
}

}  // namespace

void try_input(std::string_view input) {
  try_report(std::string(input));
  try_page(input);
  try_merging(input, true);
  try_merging(input, false);
}
