#include "launcher/job/text_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace idistrun::job {
namespace {

constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
constexpr std::string_view no_break_space = "\xc2\xa0";

void append_utf8(std::string& text, char32_t code) {
  constexpr std::array<char32_t, 4> lead{0, 0xc0, 0xe0, 0xf0};
  const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  text += static_cast<char>(lead.at(more) | code >> (6 * more));
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3f));
}

// By hand, since iconv needs modules that small containers lack.
std::string from_utf16(std::string_view bytes, bool little_endian) {
  const auto unit = [&](std::size_t at) -> char32_t {
    if (at + 1 >= bytes.size()) return 0;
    const auto first = static_cast<unsigned char>(bytes[at]), second = static_cast<unsigned char>(bytes[at + 1]);
    return little_endian ? second << 8 | first : first << 8 | second;
  };
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >> 10 == 0xd800 >> 10 && unit(at + 2) >> 10 == 0xdc00 >> 10) {
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10 | (unit(at) & 0x3ff));
    }
    append_utf8(text, code);
  }
  return text;
}

}  // namespace

std::string decode_text(std::string_view bytes, const std::string& path) {
  const bool little = bytes.starts_with("\xff\xfe") || (bytes.size() > 1 && bytes[0] != 0 && bytes[1] == 0);
  const bool big = bytes.starts_with("\xfe\xff") || (bytes.size() > 1 && bytes[0] == 0 && bytes[1] != 0);
  const std::string decoded = little || big ? from_utf16(bytes, little) : std::string(bytes);
  std::string text;
  for (std::string_view rest = decoded; !rest.empty();) {
    if (rest.front() == '\0') {
      throw UsageError(
          fmt::format("{}:{}: this is not text; save the file as UTF-8", path, std::ranges::count(text, '\n') + 1));
    }
    // On any line, since files get joined.
    if (rest.starts_with(byte_order_mark) && (text.empty() || text.back() == '\n')) {
      rest.remove_prefix(byte_order_mark.size());
      continue;
    }
    text += rest.front() == '\r' ? '\n' : rest.front();
    rest.remove_prefix(rest.starts_with("\r\r\n") ? 3 : rest.starts_with("\r\n") ? 2 : 1);
  }
  return text;
}

std::vector<Setting> content_lines(std::string_view bytes, const std::string& path) {
  std::vector<Setting> lines;
  int number = 0;
  for (const std::string& whole : split(decode_text(bytes, path), '\n')) {
    ++number;
    std::string_view line = whole;
    // Text that was copied from a web page is indented with these.
    while (line.starts_with(no_break_space)) line = trimmed(line.substr(no_break_space.size()));
    if (line.empty() || line.starts_with('#')) continue;
    lines.push_back({std::string(line), fmt::format("{}:{}:", path, number)});
  }
  return lines;
}

}  // namespace idistrun::job
