#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <random>
#include <sstream>

#include "launcher/output/line_merger.hpp"
#include "launcher/output/stream_text.hpp"

using namespace idistrun::output;
using namespace std::chrono_literals;

namespace {

struct Merged {
  explicit Merged(bool terminal, int sources = 2) {
    if (terminal) merger.resize({24, 80});
    for (int source = 0; source < sources; ++source) merger.open(source == 0);
  }
  void add(LineMerger::Source source, std::string_view bytes) { merger.add(source, bytes, now, text); }
  void close(LineMerger::Source source) { merger.close(source, now, text); }
  void wait(std::chrono::milliseconds time) {
    const auto end = now + time;
    while (merger.deadline() && *merger.deadline() <= end) merger.tick(now = *merger.deadline(), text);
    now = end;
  }

  LineMerger merger;
  LineMerger::Time now = LineMerger::Time() + 1h;
  std::string text;
};

}  // namespace

TEST_CASE("lines written in random pieces at random times come out whole, in order, and all") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    INFO("seed " << seed);
    std::mt19937 random(seed);
    constexpr int sources = 4;
    Merged screen(false, sources);
    std::vector<std::string> written(sources), unsent(sources), shown(sources);
    for (int source = 0; source < sources; ++source) {
      for (int line = 0; line < 8; ++line) {
        written[source] += std::string(1 + random() % 20, static_cast<char>('a' + source)) + "\n";
      }
    }
    unsent = written;
    while (!std::ranges::all_of(unsent, &std::string::empty)) {
      const auto source = random() % sources;
      if (unsent[source].empty()) continue;
      const std::size_t size = 1 + random() % 30;
      screen.add(source, unsent[source].substr(0, size));
      if (unsent[source].erase(0, size).empty()) screen.close(source);
      screen.wait(std::chrono::milliseconds(random() % 100));
    }
    std::istringstream lines(screen.text);
    for (std::string line; std::getline(lines, line);) shown.at(line.at(0) - 'a') += line + "\n";
    REQUIRE(shown == written);
  }
}

TEST_CASE("a prompt shows, holds others back for a while, and then gives way") {
  Merged screen(true);
  screen.add(0, "(Pdb) ");
  screen.wait(100ms);
  CHECK(screen.text == "(Pdb) ");
  screen.add(1, "step 1\n");
  screen.wait(100ms);
  CHECK(screen.text == "(Pdb) ");
  screen.wait(1s);
  CHECK(screen.text == "(Pdb) \nstep 1\n");
  CHECK_FALSE(screen.merger.deadline());
}

TEST_CASE("a second prompt waits for the first without waking anybody") {
  Merged screen(true);
  screen.add(0, "first? ");
  screen.add(1, "second? ");
  screen.wait(1h);
  CHECK(screen.text == "first? ");
  CHECK_FALSE(screen.merger.deadline());
  screen.add(0, "yes\n");
  CHECK(screen.text == "first? yes\nsecond? ");
}

TEST_CASE("the prompt of the rank that reads stdin is not hidden by another's unfinished line") {
  Merged screen(true);
  screen.add(1, "loading...");
  screen.wait(1s);
  screen.add(0, "go on? ");
  screen.wait(1s);
  CHECK(screen.text == "loading...\ngo on? ");
  CHECK_FALSE(screen.merger.deadline());
}

TEST_CASE("a bar holds up nobody") {
  Merged file(false), terminal(true);
  for (Merged* screen : {&file, &terminal}) {
    screen->add(1, "\r10%");
    screen->add(0, "line\n");
    screen->add(1, "\r20%");
    screen->add(1, "\n");
  }
  CHECK(file.text == "\r10%\nline\n\r20%\n");
  CHECK(terminal.text == "\r10%\r\x1b[Jline\n10%\r\x1b[J20%\n");
}

TEST_CASE("bars wait for the end of a prompt, however long that takes") {
  Merged screen(true);
  screen.add(0, "(Pdb) ");
  screen.wait(100ms);
  for (int step = 0; step < 100; ++step) {
    // As tqdm draws two bars, in pieces.
    for (const char* piece : {"\router", "\n", "\rinner ", "\x1b[A"}) screen.add(1, piece);
    screen.wait(100ms);
  }
  screen.add(1, "\router 99%");
  CHECK(screen.text == "(Pdb) ");
  CHECK_FALSE(screen.merger.deadline());
  screen.add(0, "c\n");
  CHECK(screen.text == "(Pdb) c\n\r\x1b[Jouter 99%\ninner ");
}

TEST_CASE("a bar that has waited is shown when its stream ends") {
  Merged screen(true);
  screen.add(0, "(Pdb) ");
  screen.wait(100ms);
  screen.add(1, "\r100%");
  screen.close(1);
  CHECK(screen.text == "(Pdb) \r\x1b[J100%\n(Pdb) ");
}

TEST_CASE("a bar is drawn above an open line that is no prompt") {
  Merged screen(true);
  screen.add(1, "loading");
  screen.wait(100ms);
  screen.add(0, "\r10%");
  screen.wait(1s);
  screen.add(1, " done\n");
  CHECK(screen.text == "loading\r\x1b[J10%\nloading\r\x1b[1A\x1b[Jloading done\n10%");
}

TEST_CASE("a line between a bar's redraws does not wait for a prompt for ever") {
  Merged screen(true);
  screen.add(0, "(Pdb) ");
  screen.wait(100ms);
  screen.add(1, "\r10%");
  screen.add(1, "\rloss 0.5\n\r20%");
  screen.wait(1s);
  CHECK(screen.text.ends_with("loss 0.5\n20%"));
}

TEST_CASE("a last line without an end gets one only if more follows") {
  Merged screen(false);
  screen.add(1, "bye");
  screen.close(1);
  CHECK(screen.text == "bye");
  screen.merger.interject("verdict\n", screen.text);
  CHECK(screen.text == "bye\nverdict\n");
}

TEST_CASE("endless lines are not held without limit") {
  Merged screen(false, 20);
  const std::string piece(65536, 'x');
  std::size_t added = 0;
  for (int round = 0; round < 20; ++round) {
    for (int source = 0; source < 20; ++source) {
      screen.add(source, piece);
      added += piece.size();
      REQUIRE(added <= screen.text.size() + held_limit + piece.size());
    }
  }
}

TEST_CASE("prefixes follow lines and bars, wherever the pieces break") {
  const std::string text = "a\n\nb\r\n\r1%\r2%\nc", expected = ">a\n>\n>b\r\n\r>1%\r>2%\n>c";
  for (std::size_t cut = 0; cut <= text.size(); ++cut) {
    Prefixer prefixer(">");
    std::string scratch, shown(prefixer.apply(text.substr(0, cut), scratch));
    shown += prefixer.apply(text.substr(cut), scratch);
    CHECK(shown == expected);
  }
}

TEST_CASE("a tail is the end of its stream") {
  Tail tail;
  std::string all;
  for (int i = 0; i < 20000; ++i) {
    const std::string piece = i == 9000 ? std::string(3 * Tail::size, 'x') : std::to_string(i);
    tail.add(piece);
    all += piece;
  }
  CHECK(tail.text() == all.substr(all.size() - Tail::size));
}
