// One epoch's progress on standard error: a bar on a terminal, plain lines elsewhere.
#pragma once

#include <chrono>
#include <cstddef>
#include <string>

namespace train {

class Progress {
 public:
  // Silent unless `shown`. A resumed epoch starts with some steps `done`.
  Progress(bool shown, std::string title, std::size_t done, std::size_t steps, std::size_t images_per_step);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  // Erases the bar.
  ~Progress();

  void advance();
  // Puts the loss on the bar, or writes a line with it.
  void report(double loss);

 private:
  using Clock = std::chrono::steady_clock;

  std::string figures() const;
  void draw();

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
