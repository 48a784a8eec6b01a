#include "launcher/hook/python_hook.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <boost/crc.hpp>
#include <boost/endian/conversion.hpp>
#include <filesystem>
#include <ranges>

#include "launcher/hook/wrapper.hpp"
#include "launcher/python_sources.inc"
#include "runtime/base/bytes.hpp"
#include "runtime/base/progress_page.hpp"

namespace idistrun::hook {
namespace {

constexpr const char* archive_name = "idistrun-hook";

std::string u16(std::uint16_t value) { return idist::bytes_of(boost::endian::native_to_little(value)); }
std::string u32(std::uint32_t value) { return idist::bytes_of(boost::endian::native_to_little(value)); }

// Without compression, and with no field that zipimport does not need.
std::string zip_archive(const PythonHook::Files& files) {
  const auto zeros = [](std::size_t count) { return std::string(count, '\0'); };
  std::string members, directory;
  for (const auto& [name, content] : files) {
    boost::crc_32_type checksum;
    checksum.process_bytes(content.data(), content.size());
    const std::string size = u32(content.size());
    const std::string header =
        fmt::format("{}{}{}{}{}{}", zeros(10), u32(checksum.checksum()), size, size, u16(name.size()), zeros(2));
    directory += fmt::format("PK\1\2{}{}{}{}{}", zeros(2), header, zeros(10), u32(members.size()), name);
    members += fmt::format("PK\3\4{}{}{}", header, name, content);
  }
  const std::string count = u16(files.size());
  return fmt::format("{}{}PK\5\6{}{}{}{}{}{}", members, directory, zeros(4), count, count, u32(directory.size()),
                     u32(members.size()), zeros(2));
}

// Without the hook of a launcher whose worker we are.
std::optional<std::string> users_python_path(const cli::Environment& environment) {
  const auto variable = environment.find("PYTHONPATH");
  if (variable == environment.end()) return std::nullopt;
  const std::string& path = variable->second;
  const std::string first = path.substr(0, path.find(':'));
  std::error_code ignored;
  if (!first.starts_with("/proc/") ||
      std::filesystem::read_symlink(first, ignored).string().find(archive_name) == std::string::npos) {
    return path;
  }
  return first == path ? std::nullopt : std::optional(path.substr(first.size() + 1));
}

// The shell text that runs before Python does, as far as it can be seen from here.
std::string wrapper_text(const job::ProgramSpec& program) {
  constexpr std::size_t limit = std::size_t{256} << 10;
  const std::string name = std::filesystem::path(program.executable).filename();
  if (name != "sh" && name != "bash" && name != "dash" && name != "zsh" && name != "ksh") {
    return process::peek_file(program.executable, 2) == "#!" ? process::peek_file(program.executable, limit) : "";
  }
  const auto script =
      std::ranges::find_if(program.arguments, [](const std::string& word) { return !word.starts_with('-'); });
  if (script == program.arguments.end()) return "";
  // Reading a pipe would take the script away from the shell.
  std::error_code ignored;
  return std::filesystem::is_regular_file(*script, ignored) ? process::peek_file(*script, limit) : *script;
}

}  // namespace

PythonHook::PythonHook(const job::JobSpec& spec, Files fork_server)
    : inherited_path_(users_python_path(spec.environment)) {
  const bool serves = !fork_server.empty();
  if (!serves && !spec.hangs.hooks_python) return;
  std::error_code ignored;
  // The /proc of another PID namespace would lead to some other process's descriptor.
  if (std::filesystem::read_symlink("/proc/self", ignored) != std::to_string(getpid())) return;
  const bool is_plain = serves || (inherited_path_ && !inherited_path_->empty());
  const auto use = is_plain ? PathUse::plain : use_of_python_path(wrapper_text(spec.program));
  if (use == PathUse::tests) return;
  const char* earlier = !inherited_path_ ? "unset" : inherited_path_->empty() ? "empty" : "set";
  // Without ".py", so that no import finds them.
  const Files modules{{"child_stack", python_child_stack}, {"debugger", python_debugger},
                      {"frames", python_frames},           {"inspector", python_inspector},
                      {"jax_ending", python_jax_ending},   {"recorders", python_recorders},
                      {"uncaught", python_uncaught},       {"waits", python_waits},
                      {"with_jax", python_with_jax},       {"with_torch", python_with_torch}};
  const std::string settings =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}", spec.hangs.hooks_python ? idist::progress::agent_address(getpid()) : "",
                  earlier, use == PathUse::guards ? "guards" : "", serves ? "serves" : "",
                  spec.hangs.post_mortem ? "post-mortem" : "", fmt::join(std::views::keys(modules), " "));
  Files files = std::move(fork_server);
  files.insert(modules.begin(), modules.end());
  files.insert({{"sitecustomize.py", python_sitecustomize}, {"hook.py", python_hook}, {"settings", settings}});
  const std::string bytes = zip_archive(files);
  process::Descriptor archive(memfd_create(archive_name, MFD_CLOEXEC));
  if (archive && write(archive.get(), bytes.data(), bytes.size()) == std::ssize(bytes)) archive_ = std::move(archive);
}

std::string PythonHook::path() const { return archive_ ? fmt::format("/proc/{}/fd/{}", getpid(), archive_.get()) : ""; }

void PythonHook::add_to(cli::Environment& variables) const {
  variables.erase("PYTHONPATH");
  if (inherited_path_) variables["PYTHONPATH"] = *inherited_path_;
  if (!archive_) return;
  std::string& entries = variables["PYTHONPATH"];
  entries = fmt::format("{}{}{}", path(), entries.empty() ? "" : ":", entries);
}

}  // namespace idistrun::hook
