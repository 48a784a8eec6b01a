// Small transformations of one worker's stream, each fed in arbitrary pieces.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "launcher/output/line_merger.hpp"

namespace idistrun::output {

// Puts a prefix before each line, and before each drawing of a progress bar.
class Prefixer {
 public:
  explicit Prefixer(std::string prefix) : prefix_(std::move(prefix)) {}

  const std::string& prefix() const { return prefix_; }
  void change(std::string prefix) { prefix_ = std::move(prefix); }

  // The result is valid as long as `bytes` and `scratch` are.
  std::string_view apply(std::string_view bytes, std::string& scratch) {
    if (prefix_.empty()) return bytes;
    scratch.clear();
    while (!bytes.empty()) {
      const char first = bytes.front();
      if (first != '\r' && (last_ == '\n' || (last_ == '\r' && first != '\n'))) scratch += prefix_;
      const auto end = std::ranges::find_if(bytes, [](char c) { return c == '\n' || c == '\r'; });
      const std::size_t size = std::min<std::size_t>(end - bytes.begin() + 1, bytes.size());
      scratch += bytes.substr(0, size);
      last_ = scratch.back();
      bytes.remove_prefix(size);
    }
    return scratch;
  }

 private:
  std::string prefix_;
  char last_ = '\n';
};

// Picks the lines that hold any of some texts.
class LineFilter {
 public:
  LineFilter(std::vector<std::string> wanted, std::string prefix)
      : wanted_(std::move(wanted)), prefix_(std::move(prefix)) {}

  std::string add(std::string_view bytes) {
    std::string picked;
    while (!bytes.empty()) {
      const std::size_t end = std::min(bytes.find('\n'), bytes.size());
      line_ += bytes.substr(0, end);
      if (end < bytes.size() || line_.size() > line_limit) picked += finish();
      bytes.remove_prefix(std::min(end + 1, bytes.size()));
    }
    return picked;
  }

  std::string finish() {
    const std::string line = std::exchange(line_, {});
    const auto is_in_line = [&](const std::string& text) { return line.find(text) != std::string::npos; };
    return std::ranges::any_of(wanted_, is_in_line) ? prefix_ + line + "\n" : "";
  }

 private:
  std::vector<std::string> wanted_;
  std::string prefix_;
  std::string line_;
};

// Remembers how a stream ended.
class Tail {
 public:
  static constexpr std::size_t size = std::size_t{16} << 10;

  void add(std::string_view bytes) {
    bytes.remove_prefix(bytes.size() - std::min(bytes.size(), size));
    // Trimming only now and then keeps many small writes cheap.
    if (bytes_.size() + bytes.size() > size + size / 2) bytes_.erase(0, bytes_.size() + bytes.size() - size);
    bytes_ += bytes;
  }

  std::string text() const { return bytes_.substr(bytes_.size() - std::min(bytes_.size(), size)); }

 private:
  std::string bytes_;
};

}  // namespace idistrun::output
