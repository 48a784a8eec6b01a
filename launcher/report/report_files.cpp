#include "launcher/report/report_files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>

#include "launcher/cli/settings.hpp"
#include "launcher/output/message.hpp"
#include "launcher/process/descriptor.hpp"
#include "launcher/report/page.hpp"

namespace idistrun::report {
namespace {

void read_log(const std::string& path, EventLog& log) {
  constexpr std::size_t piece_bytes = 1 << 16;
  const bool is_stdin = path == "-";
  try {
    const process::Descriptor file(is_stdin ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY),
                                   "open");
    log.begin_file(is_stdin ? "stdin" : path);
    for (std::string piece; !(piece = process::read_to_end(file.get(), piece_bytes)).empty();) log.add(piece);
    log.end_file();
  } catch (const std::system_error& error) {
    const char* remedy = error.code() == std::errc::is_a_directory
                             ? "name the logs in it"
                             : "--report takes the files that --events wrote, and prints the page on stdout";
    throw cli::UsageError("cannot read " + path + ": " + error.code().message() + "; " + remedy);
  }
}

}  // namespace

std::string report_on(const std::vector<std::string>& paths) {
  EventLog log;
  for (const std::string& path : paths) read_log(path, log);
  std::string html = page(log);
  for (const std::string& omission : log.omissions()) output::complain(omission);
  return html;
}

}  // namespace idistrun::report
