#include "launcher/machine/this_machine.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <net/if.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <filesystem>

#include "launcher/machine/hardware.hpp"
#include "launcher/process/descriptor.hpp"
#include "launcher/process/imports.hpp"
#include "launcher/process/spawn.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/net/framing.hpp"
#include "runtime/base/slurm_lineage.hpp"

namespace idistrun::machine {
namespace {

cli::Environment read_environment() {
  cli::Environment environment;
  for (char** entry = environ; *entry; ++entry) {
    const std::string_view text = *entry;
    if (const auto equals = text.find('='); equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

std::string read_hostname() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  return gethostname(name.data(), name.size() - 1) == 0 && name[0] != '\0' ? name.data() : "localhost";
}

// As the user's shell names it, since a symbolic link may have different targets on different hosts.
std::string working_folder(const cli::Environment& environment) {
  std::error_code ignored;
  const auto named = cli::variable_setting(environment, "PWD");
  if (named && named->value.starts_with('/') && std::filesystem::equivalent(named->value, ".", ignored))
    return named->value;
  return std::filesystem::current_path(ignored);
}

std::string random_uuid() {
  std::string digits = random_digits(16);
  digits[12] = '4';
  digits[16] = "89ab"[digits[16] % 4];
  for (const int position : {8, 13, 18, 23}) digits.insert(position, "-");
  return digits;
}

job::FileFacts inspect(const std::string& path) {
  using Kind = job::FileFacts::Kind;
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  if (S_ISDIR(status.st_mode)) return {Kind::folder};
  // Reading a pipe would take the start of the script out of it.
  return {Kind::file, access(path.c_str(), X_OK) == 0, S_ISREG(status.st_mode) ? process::peek_file(path, 1024) : ""};
}

std::string output_of(const std::vector<std::string>& words) try {
  constexpr std::size_t limit = std::size_t{64} << 20;
  const process::Descriptor nothing = process::open_null();
  process::Pipe output = process::open_pipe();
  process::Command command{.executable = words.front(),
                           .arguments = words,
                           .input = nothing.get(),
                           .output = output.write_end.get(),
                           .error = nothing.get()};
  for (char** entry = environ; *entry; ++entry) command.environment.emplace_back(*entry);
  getrlimit(RLIMIT_NOFILE, &command.open_files);
  const pid_t pid = process::spawn(command);
  output.write_end = {};
  std::string text = process::read_to_end(output.read_end.get(), limit);
  output.read_end = {};
  waitpid(pid, nullptr, 0);
  return text;
} catch (const std::system_error&) {
  return "";
}

}  // namespace

std::string random_digits(std::size_t bytes) {
  const auto random = net::random_bytes(bytes);
  return fmt::format("{:02x}", fmt::join(std::vector<unsigned char>(random.begin(), random.end()), ""));
}

job::Machine this_machine() {
  const cli::Environment environment = read_environment();
  std::error_code ignored;
  return {.environment = environment,
          .hostname = read_hostname(),
          .folder = working_folder(environment),
          .launcher = std::filesystem::read_symlink("/proc/self/exe", ignored),
          .fresh_id = random_uuid(),
          .fresh_secret = random_digits(32),
          .lineage = idist::slurm::read_lineage(cli::variables_of(environment)),
          .inspect = inspect,
          .read = process::read_file,
          .output_of = output_of,
          .imports = process::imported_names,
          .has_interface = [](const std::string& name) { return if_nametoindex(name.c_str()) != 0; },
          .has_address = [](const std::string& address) { return net::interface_of(address).has_value(); },
          .cpus = allowed_cpus,
          .gpus = visible_gpus,
          .xpus = visible_xpus};
}

}  // namespace idistrun::machine
