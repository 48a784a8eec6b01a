// One epoch's progress on standard error: a bar on a terminal, plain lines elsewhere.
#pragma once

#include <spdlog/fmt/fmt.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>

namespace train {

class Progress {
 public:
  // Silent unless `shown`. A resumed epoch starts with some steps `done`.
  Progress(bool shown, std::string title, std::size_t done, std::size_t steps, std::size_t images_per_step)
      : shown_(shown),
        bar_(shown && on_terminal()),
        title_(std::move(title)),
        first_(done),
        done_(done),
        steps_(steps),
        images_per_step_(images_per_step) {}

  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  // Erases the bar.
  ~Progress() {
    if (bar_) std::fputs("\r\033[K", stderr);
  }

  void advance() {
    steps_ = std::max(steps_, ++done_);
    if (bar_ && Clock::now() - drawn_ >= redraw_interval) draw();
  }

  // Puts the loss on the bar, or writes a line with it.
  void report(double loss) {
    loss_ = fmt::format("  loss {:.4f}", loss);
    if (shown_ && !bar_) std::fputs((title_ + "  step " + figures() + "\n").c_str(), stderr);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds redraw_interval{100};

  static bool on_terminal() {
    const char* kind = std::getenv("TERM");
    return isatty(STDERR_FILENO) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
  }

  static int terminal_columns() {
    winsize size{};
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
  }

  std::string figures() const {
    const double seconds = std::chrono::duration<double>(Clock::now() - started_).count();
    const double steps_per_second = static_cast<double>(done_ - first_) / seconds;
    const auto left = static_cast<long>(static_cast<double>(steps_ - done_) / steps_per_second);
    return fmt::format("{}/{}{}  {:.0f} images/s  {}:{:02} left", done_, steps_, loss_,
                       steps_per_second * static_cast<double>(images_per_step_), left / 60, left % 60);
  }

  void draw() {
    drawn_ = Clock::now();
    // The last column stays free, since a line that wraps cannot be drawn over.
    const int columns = terminal_columns() - 1;
    const std::size_t width = std::clamp(columns - 66, 4, 40);
    const std::size_t filled = width * done_ / steps_;
    const std::string line =
        title_ + " [" + std::string(filled, '#') + std::string(width - filled, '.') + "] " + figures();
    std::fputs(("\r" + line.substr(0, columns) + "\033[K").c_str(), stderr);
  }

  bool shown_;
  bool bar_;
  std::string title_;
  std::size_t first_;
  std::size_t done_;
  std::size_t steps_;
  std::size_t images_per_step_;
  std::string loss_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point drawn_;
};

}  // namespace train
