// Runs idistrun on this executable, for spawn(), and waits for it.
#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <idist/error.hpp>
#include <iostream>
#include <map>
#include <sstream>

#include "runtime/base/variables.hpp"
#include "runtime/bootstrap/placement.hpp"
#include "runtime/bootstrap/spawning.hpp"
#include "runtime/supervision/failure.hpp"

namespace idist::detail {
namespace {

namespace fs = std::filesystem;

// Taken before main, whose chdir() the workers will repeat.
const std::string first_folder = [] {
  std::error_code ignored;
  return fs::current_path(ignored).string();
}();

bool is_program(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0;
}

fs::path find_launcher(const fs::path& self) {
  if (const auto given = environment_variable("IDIST_LAUNCHER")) {
    if (!is_program(*given)) throw Error("IDIST_LAUNCHER is '" + *given + "', which is no program");
    return fs::absolute(*given);
  }
  Dl_info library{};
  ::dladdr(reinterpret_cast<void*>(&relaunch), &library);
  std::vector<fs::path> folders = {self.parent_path(), fs::path(library.dli_fname).parent_path() / "../bin"};
  std::istringstream path(environment_variable("PATH").value_or(""));
  for (std::string folder; std::getline(path, folder, ':');) folders.emplace_back(folder);
  for (const fs::path& folder : folders) {
    if (is_program(folder / "idistrun")) return fs::absolute(folder / "idistrun");
  }
  throw Error("spawn cannot find idistrun beside " + self.string() + " or on PATH; set IDIST_LAUNCHER to it");
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> environment_with(std::vector<std::string> added) {
  std::vector<std::string> entries = added;
  for (char** entry = environ; *entry; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "=") + 1);
    if (std::ranges::none_of(added, [&](const std::string& one) { return one.starts_with(name); })) {
      entries.emplace_back(*entry);
    }
  }
  return entries;
}

// Returns how the child ended, and leaves it unreaped, so that its pid cannot pass to another process meanwhile.
siginfo_t relay_signals_until_exit(pid_t child) {
  static std::atomic<pid_t> target;
  target = child;
  struct sigaction action{};
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  action.sa_sigaction = [](int signal, siginfo_t* info, void*) {
    // The terminal has sent Ctrl-C to the launcher too, which would take a second one as a request to kill.
    if (info->si_code != SI_KERNEL || signal == SIGHUP) ::kill(target, signal);
  };
  std::map<int, struct sigaction> earlier;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2})
    ::sigaction(signal, &action, &earlier[signal]);
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [signal, handler] : earlier) ::sigaction(signal, &handler, nullptr);
  });
  siginfo_t end{};
  while (::waitid(P_PID, child, &end, WEXITED | WNOWAIT) != 0) {
    if (errno != EINTR) throw Error("spawn cannot learn how its workers ended; this program must not ignore SIGCHLD");
  }
  return end;
}

int run(std::vector<std::string> command, std::vector<std::string> environment) {
  const std::vector<char*> argv = pointers_to(command);
  const std::vector<char*> envp = pointers_to(environment);
  std::cout.flush();
  std::fflush(nullptr);
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw Error(std::string("spawn cannot start a process: ") + std::strerror(errno));
  if (child == 0) {
    // The signal comes when the forking thread ends, and that thread waits below.
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() == parent && ::chdir(first_folder.c_str()) == 0) ::execve(argv.front(), argv.data(), envp.data());
    ::_exit(127);
  }
  const siginfo_t end = relay_signals_until_exit(child);
  ::waitpid(child, nullptr, 0);
  return end.si_code == CLD_EXITED ? end.si_status : 128 + end.si_status;
}

}  // namespace

void relaunch(const std::vector<std::string>& options, std::vector<std::string> variables) {
  const fs::path self = fs::read_symlink("/proc/self/exe");
  std::vector<std::string> command = {find_launcher(self)};
  command.insert(command.end(), options.begin(), options.end());
  command.insert(command.end(), {"--no-python", "--", self});
  std::ifstream arguments("/proc/self/cmdline");
  arguments.ignore(std::numeric_limits<std::streamsize>::max(), '\0');
  for (std::string word; std::getline(arguments, word, '\0');) command.push_back(word);

  std::string scratch = fs::absolute(environment_variable("TMPDIR").value_or("/tmp")) / "idist-spawn-XXXXXX";
  if (!::mkdtemp(scratch.data())) throw Error("spawn cannot make " + scratch + ": " + std::strerror(errno));
  std::error_code ignored;
  const auto removal = c10::make_scope_exit([&] { fs::remove_all(scratch, ignored); });
  // As torchrun does, the launcher copies the record of the worker at fault to its own error file.
  const std::string error_file = scratch + "/error.json";
  variables.push_back(std::string(variables::error_file) + "=" + error_file);
  const int code = run(std::move(command), environment_with(std::move(variables)));
  if (code == 0) return;
  const std::string cause = read_failure(error_file);
  throw SpawnError(c10::str("the spawned job ended with code ", code, cause.empty() ? "" : ": ", cause), code);
}

}  // namespace idist::detail
