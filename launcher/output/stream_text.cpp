#include "launcher/output/stream_text.hpp"

#include <algorithm>
#include <utility>

#include "launcher/output/line_merger.hpp"

namespace idistrun::output {

std::string_view Prefixer::apply(std::string_view bytes, std::string& scratch) {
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

std::string LineFilter::add(std::string_view bytes) {
  std::string picked;
  while (!bytes.empty()) {
    const std::size_t end = std::min(bytes.find('\n'), bytes.size());
    line_ += bytes.substr(0, end);
    if (end < bytes.size() || line_.size() > line_limit) picked += finish();
    bytes.remove_prefix(std::min(end + 1, bytes.size()));
  }
  return picked;
}

std::string LineFilter::finish() {
  const std::string line = std::exchange(line_, {});
  const auto is_in_line = [&](const std::string& text) { return line.find(text) != std::string::npos; };
  return std::ranges::any_of(wanted_, is_in_line) ? prefix_ + line + "\n" : "";
}

void Tail::add(std::string_view bytes) {
  bytes.remove_prefix(bytes.size() - std::min(bytes.size(), size));
  // Trimming only now and then keeps many small writes cheap.
  if (bytes_.size() + bytes.size() > size + size / 2) bytes_.erase(0, bytes_.size() + bytes.size() - size);
  bytes_ += bytes;
}

}  // namespace idistrun::output
