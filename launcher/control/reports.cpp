#include "launcher/control/reports.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/hex.hpp>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "launcher/config/hosts.hpp"

namespace idistrun::control {

std::string make_mark(std::string_view random) { return "\x1e" + std::string(random); }

// MARK KIND NODE CODE MORE TEXT, where MORE is + or . and TEXT is in hexadecimal.
std::string encode(const NodeReport& report, const std::string& mark) {
  constexpr std::size_t piece_size = 400;  // of the text, so that a line stays within srun's limit
  std::string lines;
  std::string_view rest = std::string_view(report.text).substr(0, report_limit);
  do {
    const std::string_view piece = rest.substr(0, piece_size);
    rest.remove_prefix(piece.size());
    lines += fmt::format("{} {} {} {} {} {}\n", mark, static_cast<char>(report.kind), report.node, report.code,
                         rest.empty() ? '.' : '+', boost::algorithm::hex_lower(std::string(piece)));
  } while (!rest.empty());
  return lines;
}

std::string ReportFilter::extract(std::string_view bytes, std::vector<NodeReport>& reports) {
  held_ += bytes;
  std::string plain;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const std::size_t start = std::min(rest.find(mark_.front()), rest.size());
    plain += rest.substr(0, start);
    rest.remove_prefix(start);
    if (mark_.starts_with(rest)) break;
    const std::size_t end = rest.starts_with(mark_) ? rest.find('\n') : std::string_view::npos;
    if (end <= srun_line_limit) {
      read_line(rest.substr(mark_.size(), end - mark_.size()), reports);
      rest.remove_prefix(end + 1);
    } else if (rest.starts_with(mark_) && rest.size() <= srun_line_limit) {
      break;
    } else {
      plain += rest.front();
      rest.remove_prefix(1);
    }
  }
  held_.erase(0, held_.size() - rest.size());
  return plain;
}

void ReportFilter::read_line(std::string_view line, std::vector<NodeReport>& reports) {
  std::istringstream fields{std::string(line)};
  char kind = 0, more = 0;
  NodeReport report;
  if (!(fields >> kind >> report.node >> report.code >> more)) return;
  if (report.node < 0 || report.node >= config::node_limit) return;
  std::string digits, &text = unfinished_[report.node];
  fields >> digits;
  for (std::size_t i = 0; i + 1 < digits.size() && text.size() < report_limit; i += 2) {
    text += static_cast<char>(std::strtol(digits.substr(i, 2).c_str(), nullptr, 16));
  }
  if (more == '+') return;
  report.kind = static_cast<NodeReport::Kind>(kind);
  report.text = std::move(unfinished_.extract(report.node).mapped());
  reports.push_back(std::move(report));
}

}  // namespace idistrun::control
