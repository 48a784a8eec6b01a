// Small transformations of one worker's stream, each fed in arbitrary pieces.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace idistrun::output {

// Puts a prefix before each line, and before each drawing of a progress bar.
class Prefixer {
 public:
  explicit Prefixer(std::string prefix) : prefix_(std::move(prefix)) {}

  void change(std::string prefix) { prefix_ = std::move(prefix); }

  // The result is valid as long as `bytes` and `scratch` are.
  std::string_view apply(std::string_view bytes, std::string& scratch);

 private:
  std::string prefix_;
  char last_ = '\n';
};

// Picks the lines that hold any of some texts.
class LineFilter {
 public:
  LineFilter(std::vector<std::string> wanted, std::string prefix)
      : wanted_(std::move(wanted)), prefix_(std::move(prefix)) {}

  std::string add(std::string_view bytes);
  std::string finish();

 private:
  std::vector<std::string> wanted_;
  std::string prefix_;
  std::string line_;
};

// Remembers how a stream ended.
class Tail {
 public:
  static constexpr std::size_t size = std::size_t{16} << 10;

  void add(std::string_view bytes);
  std::string text() const { return bytes_.substr(bytes_.size() - std::min(bytes_.size(), size)); }

 private:
  std::string bytes_;
};

}  // namespace idistrun::output
