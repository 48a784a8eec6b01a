#include "launcher/inspect/source_lines.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>
#include <tuple>

#include "launcher/cli/text.hpp"
#include "launcher/process/descriptor.hpp"
#include "launcher/process/elf.hpp"
#include "launcher/process/spawn.hpp"

namespace idistrun::inspect {
namespace {

constexpr std::chrono::seconds addr2line_timeout{60};
constexpr std::size_t addr2line_output_limit = std::size_t{16} << 20;
constexpr std::size_t addr2lines_at_once = 4;
constexpr std::size_t offsets_per_run = 1024;
constexpr std::size_t offsets_remembered = 4096;  // of each file
constexpr std::size_t files_remembered = 64;

// LLVM's comes first, since it reads only the parts of a file that it needs.
std::vector<std::string> find_addr2lines() {
  const char* path = std::getenv("PATH");
  const std::vector<std::string> folders = cli::split(std::string(path ? path : "") + ":/usr/bin", ':');
  std::vector<std::string> tools;
  for (const char* name : {"/llvm-addr2line", "/addr2line"}) {
    const auto folder = std::ranges::find_if(folders, [&](const std::string& each) {
      return each.starts_with('/') && access((each + name).c_str(), X_OK) == 0;
    });
    if (folder != folders.end()) tools.push_back(*folder + name);
  }
  return tools;
}

// Nothing if the stream does not end within the limits.
std::string read_in_time(int descriptor, std::chrono::steady_clock::time_point deadline) {
  std::string text;
  std::array<char, 65536> buffer;
  while (text.size() < addr2line_output_limit) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now()).count();
    pollfd readable{descriptor, POLLIN};
    if (left <= 0 || poll(&readable, 1, static_cast<int>(left)) <= 0) break;
    const ssize_t size = read(descriptor, buffer.data(), buffer.size());
    if (size <= 0) return text;
    text.append(buffer.data(), size);
  }
  return {};
}

// Needs a thread of its own. The event loop reaps the child, whose pid is thus never safe to signal from here. Instead,
// the kernel kills it when this thread ends.
SourceLines run_addr2line(const std::string& tool, const std::string& file, const std::vector<std::uint64_t>& offsets,
                          std::chrono::steady_clock::time_point deadline) {
  try {
    const process::Descriptor null = process::open_null();
    process::Pipe out = process::open_pipe();
    // Few variables, since DEBUGINFOD_URLS would send it to the network.
    process::Command command{.executable = tool,
                             .arguments = {tool, "-a", "-f", "-i", "-C", "-e", file},
                             .input = null.get(),
                             .output = out.write_end.get(),
                             .error = null.get()};
    if (const char* libraries = std::getenv("LD_LIBRARY_PATH"))
      command.environment.push_back(std::string("LD_LIBRARY_PATH=") + libraries);
    for (const std::uint64_t offset : offsets) command.arguments.push_back(fmt::format("{:#x}", offset));
    getrlimit(RLIMIT_NOFILE, &command.open_files);
    process::spawn(command);
    out.write_end = {};
    return diagnosis::read_source_lines(read_in_time(out.read_end.get(), deadline));
  } catch (const std::system_error&) {
    return {};
  }
}

// Some builds of LLVM's cannot read sections that zstd has compressed, and binutils' cannot read split DWARF.
SourceLines try_each_addr2line(const std::string& file, const std::vector<std::uint64_t>& offsets) {
  const auto deadline = std::chrono::steady_clock::now() + addr2line_timeout;
  const auto has_line = [](const auto& each) { return !each.second.empty() && each.second.back().line > 0; };
  SourceLines lines;
  for (const std::string& tool : find_addr2lines()) {
    lines = run_addr2line(tool, file, offsets, deadline);
    if (std::ranges::any_of(lines, has_line) || std::chrono::steady_clock::now() >= deadline) break;
  }
  return lines;
}

class LineCache {
 public:
  std::map<std::string, SourceLines> find(const std::map<std::string, std::set<std::uint64_t>>& offsets,
                                          std::chrono::steady_clock::time_point deadline) {
    const std::scoped_lock lock(mutex_);
    for (auto& [_, file] : files_) file.collect({});
    if (files_.size() > files_remembered)
      std::erase_if(files_, [](const auto& each) { return !each.second.is_busy(); });

    std::map<std::string, File*> asked;
    for (const auto& [path, wanted] : offsets) {
      struct stat status{};
      if (stat(path.c_str(), &status) != 0 || !process::has_debug_information(path)) continue;
      asked[path] = &files_[{status.st_dev, status.st_ino, status.st_mtim.tv_sec, status.st_mtim.tv_nsec}];
      look_up(*asked[path], path, wanted);
    }
    std::map<std::string, SourceLines> found;
    for (const auto& [path, file] : asked) {
      file->collect(deadline);
      found[path] = file->known;
    }
    return found;
  }

 private:
  struct File {
    SourceLines known;
    std::future<SourceLines> coming;

    bool is_busy() const { return coming.valid(); }
    void collect(std::chrono::steady_clock::time_point deadline) {
      if (is_busy() && coming.wait_until(deadline) == std::future_status::ready) known.merge(coming.get());
    }
  };

  void look_up(File& file, const std::string& path, const std::set<std::uint64_t>& wanted) {
    const std::size_t busy = std::ranges::count_if(files_, [](const auto& each) { return each.second.is_busy(); });
    if (file.is_busy() || busy >= addr2lines_at_once) return;
    if (file.known.size() > offsets_remembered) file.known.clear();
    std::vector<std::uint64_t> missing;
    for (const std::uint64_t offset : wanted) {
      if (!file.known.contains(offset) && missing.size() < offsets_per_run) missing.push_back(offset);
    }
    if (missing.empty()) return;
    std::packaged_task<SourceLines()> task([path, missing] { return try_each_addr2line(path, missing); });
    file.coming = task.get_future();
    try {
      std::thread(std::move(task)).detach();
    } catch (const std::system_error&) {
      file.coming = {};
    }
  }

  std::mutex mutex_;
  std::map<std::tuple<dev_t, ino_t, time_t, long>, File> files_;
};

}  // namespace

std::map<std::string, SourceLines> find_source_lines(const std::map<std::string, std::set<std::uint64_t>>& offsets,
                                                     std::chrono::steady_clock::time_point deadline) {
  // Never destroyed, since the agent may exit while a thread is in here.
  static LineCache& cache = *new LineCache;
  return cache.find(offsets, deadline);
}

}  // namespace idistrun::inspect
