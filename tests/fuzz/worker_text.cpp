// The input is tried as everything that a worker or another node can make the launcher read.
#include "launcher/diagnosis/verdict.hpp"
#include "launcher/output/line_merger.hpp"
#include "launcher/output/message.hpp"
#include "launcher/report/page.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "tests/fuzz/input.hpp"

using namespace idistrun;

namespace {

void try_report(const std::string& text) {
  diagnosis::Evidence evidence;
  evidence.add(diagnosis::examine({.exit_code = 1, .at_exit = {text, text, text}}));
  evidence.add(
      diagnosis::examine({.rank = 1, .exit_code = 1, .at_exit = {.told = {diagnosis::parse_exception(text)}}}));
  diagnosis::read_crash(text);
  const auto done = std::get<membership::Done>(membership::decode(encode(membership::Done{.evidence = evidence})));
  const membership::Finish result = diagnosis::decide({.evidence = {done.evidence}}).finish;
  require(result.code == 1 && output::message_lines(result.text).find('\x1b') == std::string::npos);
}

void try_merging(std::string_view input, bool terminal) {
  output::LineMerger merger;
  if (terminal) merger.resize({5, 12});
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

// Three streams take turns, one with a tag. Whatever they do, a later line gets through.
void try_sharing(std::string_view input) {
  output::Screen screen;
  screen.resize({5, 12});
  std::string out;
  for (std::size_t at = 0; at < input.size(); at += 11) {
    const auto source = static_cast<std::size_t>(input[at] & 127) % 3;
    screen.write(source, input.substr(at, 11), source == 0 ? "[0] " : "", out);
    if (input[at] == 'z') screen.close(source, out);
  }
  out.clear();
  screen.write(3, "last\n", "", out);
  require(out.find("last\n") != std::string::npos);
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
  } catch (const cli::UsageError&) {
    return;
  }
}

}  // namespace

void try_input(std::string_view input) {
  try_report(std::string(input));
  try_page(input);
  try_sharing(input);
  try_merging(input, true);
  try_merging(input, false);
}
