#include "launcher/config/text_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/endian/conversion.hpp>
#include <boost/locale/encoding_utf.hpp>
#include <cctype>
#include <cstdint>
#include <optional>

namespace idistrun::config {
namespace {

constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";

// Boost's conversion is in its headers, while iconv needs modules that small containers lack.
template <typename Unit>
std::optional<std::string> as_utf8(std::basic_string_view<Unit> units) {
  namespace conv = boost::locale::conv;
  try {
    return conv::utf_to_utf<char>(units.data(), units.data() + units.size(), conv::stop);
  } catch (const conv::conversion_error&) {
    return std::nullopt;
  }
}

[[noreturn]] void reject_after(std::string_view text, const std::string& path, std::string_view cause) {
  throw cli::UsageError(fmt::format("{}:{}: {}", path, std::ranges::count(text, '\n') + 1, cause));
}

// A line at a time, so that an error can name it.
template <typename Unit>
std::string decode_lines(std::basic_string_view<Unit> units, const std::string& path) {
  std::string text;
  while (!units.empty()) {
    const auto is_line_end = [](Unit unit) { return unit == '\n' || unit == '\r'; };
    const std::size_t length = std::ranges::find_if(units, is_line_end) - units.begin();
    auto line = as_utf8(units.substr(0, length));
    if (!line || line->find('\0') != std::string::npos) {
      reject_after(text, path,
                   sizeof(Unit) == 1 ? "this is not UTF-8; save the whole file as UTF-8"
                                     : "this is not UTF-16, as the file's start says; save the whole file as UTF-8");
    }
    // On any line, since files get joined.
    const auto last_mark = line->rfind(byte_order_mark);
    if (last_mark == 0) line->erase(0, byte_order_mark.size());
    if (last_mark != 0 && last_mark != std::string::npos) {
      reject_after(text, path, "a byte order mark shows that another file starts within this line; break it there");
    }
    text += *line;
    units.remove_prefix(length);
    if (units.empty()) break;
    text += '\n';
    // CR LF is one line end, also if it has been converted twice.
    const auto returns = units.substr(0, 3).find_first_not_of('\r');
    units.remove_prefix(returns != units.npos && units[returns] == '\n' ? returns + 1 : 1);
  }
  return text;
}

std::string decode_utf16(std::string_view bytes, boost::endian::order order, const std::string& path) {
  std::u16string units(bytes.size() / 2, 0);
  std::copy_n(bytes.begin(), 2 * units.size(), reinterpret_cast<char*>(units.data()));
  for (char16_t& unit : units) {
    unit = boost::endian::conditional_reverse(std::uint16_t{unit}, order, boost::endian::order::native);
  }
  std::string text = decode_lines<char16_t>(units, path);
  // What `echo >>` adds is valid UTF-16 as well, and would turn into Chinese letters at the end of the last line.
  const std::string_view tail = bytes.substr(2 * (units.find_last_of(u"\r\n") + 1));
  const std::string_view added = tail.substr(tail.rfind('\0') + 1);
  if (bytes.size() % 2 != 0 || (added.find('\n') != std::string_view::npos && as_utf8(added))) {
    reject_after(text, path, "UTF-16 ends here, and 8-bit text seems to follow; save the whole file as UTF-8");
  }
  return text;
}

}  // namespace

std::string decode_text(std::string_view bytes, const std::string& path) {
  if (bytes.starts_with("\xff\xfe")) return decode_utf16(bytes.substr(2), boost::endian::order::little, path);
  if (bytes.starts_with("\xfe\xff")) return decode_utf16(bytes.substr(2), boost::endian::order::big, path);
  return decode_lines(bytes, path);
}

std::vector<cli::Setting> content_lines(std::string_view bytes, const std::string& path) {
  std::vector<cli::Setting> lines;
  int number = 0;
  for (const std::string& whole : cli::split(decode_text(bytes, path), '\n')) {
    ++number;
    std::string_view line = whole;
    while (line.starts_with(no_break_space)) line = cli::trimmed(line.substr(no_break_space.size()));
    if (line.empty() || line.starts_with('#')) continue;
    lines.push_back({std::string(line), fmt::format("{}:{}:", path, number)});
  }
  return lines;
}

bool starts_with_expansion(std::string_view text) {
  if (text.starts_with('`')) return true;
  return text.size() > 1 && text[0] == '$' &&
         (std::isalnum(static_cast<unsigned char>(text[1])) ||
          std::string_view("_{([$?!#*@-").find(text[1]) != std::string_view::npos);
}

void require_literal_path(const cli::Setting& path) {
  bool expands = path.value.starts_with('~');
  for (std::string_view rest = path.value; !rest.empty(); rest.remove_prefix(1)) expands |= starts_with_expansion(rest);
  if (expands) path.reject("no shell expands ~ or $ in this file; write the path out, or give it on the command line");
}

}  // namespace idistrun::config
