#include "launcher/pmix/installation.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <set>

#include "launcher/cli/text.hpp"
#include "launcher/job/mpi_variables.hpp"
#include "launcher/process/descendants.hpp"
#include "launcher/process/descriptor.hpp"

namespace idistrun::pmix {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t proc_file_limit = std::size_t{16} << 20;

// Open MPI 4 has libpmix inside this plug-in, unless it was built with an outside one.
constexpr std::string_view built_in = "mca_pmix_pmix";

std::vector<std::string> libraries_in(std::string_view maps) {
  std::set<fs::path> mapped;
  for (const std::string& line : cli::split(maps, '\n')) {
    if (const auto start = line.find('/'); start != std::string::npos) mapped.insert(line.substr(start));
  }
  std::vector<std::string> libraries;
  const auto add = [&](std::string_view start) {
    const std::size_t known = libraries.size();
    for (const fs::path& path : mapped) {
      if (path.filename().string().starts_with(start)) libraries.push_back(path);
    }
    return libraries.size() > known;
  };
  // The program's own search path may be all that leads to these.
  add("libevent");
  add("libhwloc");
  // Wheels add a hash to a library's name. A build without plug-ins has them all in libopen-pal.
  if (!add(built_in) && !add("libpmix.") && !add("libpmix-") && !add("libopen-pal")) libraries.clear();
  return libraries;
}

bool holds_socket(pid_t pid, const fs::path& target) {
  std::error_code error, closed;
  for (fs::directory_iterator each(fmt::format("/proc/{}/fd", pid), error), end; each != end; each.increment(error)) {
    if (fs::read_symlink(*each, closed) == target) return true;
  }
  return false;
}

}  // namespace

Installation installation_in(std::string_view maps, std::string_view environment) {
  Installation found{libraries_in(maps)};
  cli::Environment& variables = found.environment;
  for (const std::string& entry : cli::split(environment, '\0')) {
    if (const auto equals = entry.find('='); equals != std::string::npos) {
      variables.emplace(entry.substr(0, equals), entry.substr(equals + 1));
    }
  }
  job::leave_pmix_job(variables);
  variables.erase("LD_PRELOAD");
  // An Open MPI that has been moved tells its own libpmix so only after the program's start.
  const bool is_built_in = !found.libraries.empty() && found.libraries.back().find(built_in) != std::string::npos;
  if (is_built_in && variables.contains("OPAL_PREFIX"))
    variables.emplace("PMIX_INSTALL_PREFIX", variables["OPAL_PREFIX"]);
  variables["PMIX_MCA_psec"] = "native";  // or a client could choose none
  variables["PMIX_MCA_gds"] = "hash";
  variables["PMIX_MCA_plog"] = "default";  // which leaves it to the host
  // Clients survey the hardware for themselves, and the server's survey would only delay them.
  variables["HWLOC_SYNTHETIC"] = "pu:1";
  variables["HWLOC_PLUGINS_PATH"] = "";
  return found;
}

Installation installation_behind(std::uint64_t socket) {
  const fs::path target = fmt::format("socket:[{}]", socket);
  for (const process::Vitals& each : process::descendants()) {
    if (!holds_socket(each.pid, target)) continue;
    return installation_in(process::peek_file(fmt::format("/proc/{}/maps", each.pid), proc_file_limit),
                           process::peek_file(fmt::format("/proc/{}/environ", each.pid), proc_file_limit));
  }
  return installation_in({}, {});
}

}  // namespace idistrun::pmix
