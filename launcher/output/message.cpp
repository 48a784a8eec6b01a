#include "launcher/output/message.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

namespace idistrun::output {

std::string one_line(std::string_view text) {
  std::string line;
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    if (c == '\t' || (code >= ' ' && code != 0x7f)) {
      line += c;
    } else {
      line += c == '\n' ? "\\n" : fmt::format("\\x{:02x}", code);
    }
  }
  return line;
}

std::string message_lines(std::string_view text, bool highlight) {
  std::string lines;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    const std::string shown = (line.starts_with(' ') ? "" : "idistrun: ") + one_line(line);
    lines += (highlight && lines.empty() ? "\x1b[1;31m" + shown + "\x1b[0m" : shown) + "\n";
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return lines;
}

void complain(std::string_view text) { std::fputs(message_lines(one_line(text)).c_str(), stderr); }

}  // namespace idistrun::output
