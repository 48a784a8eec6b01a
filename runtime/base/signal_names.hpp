// Signals by name. glibc has this only from 2.32.
#pragma once

#include <array>
#include <csignal>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace idist {

inline constexpr auto signal_names = std::to_array<std::pair<int, std::string_view>>({
    {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},       {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},   {SIGTRAP, "SIGTRAP"},
    {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},       {SIGFPE, "SIGFPE"},   {SIGKILL, "SIGKILL"}, {SIGUSR1, "SIGUSR1"},
    {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"},     {SIGPIPE, "SIGPIPE"}, {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"},
    {SIGCHLD, "SIGCHLD"}, {SIGCONT, "SIGCONT"},     {SIGSTOP, "SIGSTOP"}, {SIGTSTP, "SIGTSTP"}, {SIGTTIN, "SIGTTIN"},
    {SIGTTOU, "SIGTTOU"}, {SIGURG, "SIGURG"},       {SIGXCPU, "SIGXCPU"}, {SIGXFSZ, "SIGXFSZ"}, {SIGPROF, "SIGPROF"},
    {SIGPWR, "SIGPWR"},   {SIGVTALRM, "SIGVTALRM"}, {SIGSYS, "SIGSYS"},   {SIGIO, "SIGIO"},     {SIGWINCH, "SIGWINCH"},
});

inline std::string signal_name(int signal) {
  for (const auto& [number, name] : signal_names) {
    if (number == signal) return std::string(name);
  }
  return "signal " + std::to_string(signal);
}

// Takes "SIGTERM" or "TERM".
inline std::optional<int> signal_number(std::string_view text) {
  for (const auto& [number, name] : signal_names) {
    if (name == text || name.substr(3) == text) return number;
  }
  return std::nullopt;
}

}  // namespace idist
