#include "launcher/control/commands.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <mbedtls/md.h>

#include <algorithm>
#include <array>

#include "runtime/base/loopback.hpp"

namespace idistrun::control {
namespace {

using namespace std::chrono_literals;

constexpr int ssh_own_failure = 255;

// It passes in single quotes through the account's shell, which may be csh or fish. So it is sent as one line, and
// has no single quote, backslash or exclamation mark. A copy goes to the first folder that allows programs.
constexpr std::string_view script_form = R"sh(
read -r path;
for file in "$path" "$(command -v idistrun)"; do
[ -x "$file" ] && [ "$(sha256sum 2>/dev/null <"$file")" = "{digest}  -" ] && exec "$file" {serve_flag};
done;
if [ "$(uname -sm)" = "{platform}" ]; then
for parent in "${{TMPDIR:-/tmp}}" "$HOME" /dev/shm; do
folder=$(mktemp -d "$parent/idistrun.XXXXXX" 2>/dev/null) || continue; file=$folder/idistrun;
if touch "$file" && chmod 700 "$file" && [ -x "$file" ]; then
echo; echo {wants_binary};
head -c {size} >"$file" && [ $(wc -c <"$file") = {size} ] && "$file" --version >/dev/null && exec "$file" {serve_flag} {is_copy};
rm -rf "$folder"; break;
fi; rm -rf "$folder";
done; fi;
[ "$(idistrun --version 2>/dev/null)" = "{version}" ] && exec idistrun {serve_flag};
echo "this $(uname -sm) machine cannot store or run a copy of idistrun; install {version} on PATH there" >&2; exit 125
)sh";

std::string sha256_of(const std::string& bytes) {
  std::array<unsigned char, 32> digest{};
  mbedtls_md(mbedtls_md_info_from_type(MBEDTLS_MD_SHA256), reinterpret_cast<const unsigned char*>(bytes.data()),
             bytes.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

long whole_seconds(cli::Duration duration) {
  return std::max(1L, std::chrono::ceil<std::chrono::seconds>(duration).count());
}

std::vector<std::string> login_words(const job::RemoteSpec& spec, const config::Host& host) {
  std::vector<std::string> words;
  if (!spec.ssh_port.empty()) words.insert(words.end(), {"-p", spec.ssh_port});
  if (!spec.ssh_identity.empty()) words.insert(words.end(), {"-i", spec.ssh_identity});
  if (!host.user.empty()) words.insert(words.end(), {"-l", host.user});
  words.insert(words.end(), {"--", host.name});
  return words;
}

}  // namespace

std::string bootstrap_script(const Binary& binary) {
  std::string script = fmt::format(script_form, fmt::arg("digest", sha256_of(binary.content)),
                                   fmt::arg("size", binary.content.size()), fmt::arg("platform", binary.platform),
                                   fmt::arg("version", binary.version), fmt::arg("serve_flag", serve_flag),
                                   fmt::arg("is_copy", is_copy), fmt::arg("wants_binary", wants_binary));
  std::ranges::replace(script, '\n', ' ');
  return std::string(cli::trimmed(script));
}

std::vector<std::string> ssh_command(const job::RemoteSpec& spec, const config::Host& host, const std::string& script) {
  const job::RendezvousSpec& nodes = spec.first.rendezvous;
  const long interval = std::min(5L, whole_seconds(nodes.node_timeout / 5));
  std::vector<std::string> words{
      "ssh",
      "-T",
      "-oBatchMode=yes",
      fmt::format("-oConnectTimeout={}", whole_seconds(std::min<cli::Duration>(nodes.join_timeout, 30s))),
      fmt::format("-oServerAliveInterval={}", interval),
      fmt::format("-oServerAliveCountMax={}", whole_seconds(nodes.node_timeout / interval) + 1)};
  std::ranges::copy(login_words(spec, host), std::back_inserter(words));
  words.push_back("exec " + cli::shell_line({"sh", "-c", script}));
  return words;
}

// A site's default could bind our one task, and so all its workers, to a single core.
std::vector<std::string> srun_command(const job::RemoteSpec& spec, const std::string& binary_path,
                                      const std::string& if_missing) {
  std::vector<std::string> words{"srun",
                                 fmt::format("--nodes={}", spec.node_count),
                                 fmt::format("--ntasks={}", spec.node_count),
                                 "--ntasks-per-node=1",
                                 "--whole",
                                 "--cpu-bind=none",
                                 "--mpi=none",
                                 "--kill-on-bad-exit=0",
                                 "--wait=0",
                                 "--export=ALL",
                                 "--input=all"};
  // A step that names GPUs, as srun_variables does, gets no other part of the job's request.
  if (spec.has_gpus && !spec.other_resources.empty()) {
    words.push_back(fmt::format("--gres={}", fmt::join(spec.other_resources, ",")));
  }
  if (spec.first.rendezvous.is_elastic) words.emplace_back("--no-kill");
  if (spec.is_inside_step) words.emplace_back("--overlap");
  const std::string script = fmt::format(
      R"(unset SLURM_GPUS_PER_SOCKET; [ -x "$0" ] && exec "$0" {}; printf %s "$1" >&2; exit 125)", serve_flag);
  words.insert(words.end(), {"/bin/sh", "-c", script, binary_path, if_missing});
  return words;
}

// A step that names no GPUs gets the job's request, which may be for each task, or for more nodes. One that names them
// only by socket gets all that the job has on each node, since SLURM does not count a step's by socket. Newer versions
// warn of that if it comes as an option.
cli::Environment srun_variables(const job::RemoteSpec& spec) {
  return spec.has_gpus ? cli::Environment{{"SLURM_GPUS_PER_SOCKET", "1"}} : cli::Environment();
}

cli::Environment srun_environment(const job::RemoteSpec& spec) {
  cli::Environment inherited = spec.environment;
  constexpr std::array names{"SLURM_LABELIO",   "SLURM_UNBUFFEREDIO", "SLURM_STDOUTMODE", "SLURM_STDERRMODE",
                             "SLURM_EXACT",     "SLURM_DISTRIBUTION", "SLURM_PTY_PORT",   "SLURM_GPU_BIND",
                             "SLURM_TRES_BIND", "SLURM_NTASKS",       "SLURM_NPROCS",     "IDIST_SECRET",
                             "SLURM_STEP_GRES", "SRUN_OUTPUT",        "SRUN_ERROR"};
  std::erase_if(inherited, [&](const auto& entry) {
    const std::string& name = entry.first;
    const bool is_slurms = name.starts_with("SLURM_") || name.starts_with("SRUN_");
    return (is_slurms && name.ends_with("_PER_TASK")) || name.starts_with("SLURM_NTASKS_PER_") ||
           std::ranges::count(names, name) > 0;
  });
  inherited.merge(srun_variables(spec));
  return inherited;
}

std::string explain_ssh(const job::RemoteSpec& spec, const config::Host& host, int code, std::string_view errors) {
  std::vector<std::string> lines = cli::split(errors, '\n');
  std::erase(lines, "");
  const std::string last = lines.empty() ? fmt::format("it exited with code {}", code) : lines.back();
  if (code != ssh_own_failure) {
    constexpr std::size_t shown = 3;
    std::string text = fmt::format("idistrun did not start on {}: {}", host.name, last);
    for (std::size_t i = lines.size() - std::min(lines.size(), shown); i + 1 < lines.size(); ++i) {
      text += "\n    " + lines[i];
    }
    return text;
  }
  std::vector<std::string> words = login_words(spec, host);
  std::erase(words, "--");
  const std::string login = cli::shell_line(words);
  const auto says = [&](std::string_view text) { return errors.find(text) != std::string_view::npos; };
  std::string remedy = fmt::format("see whether this works: ssh {} true", login);
  if (says("Permission denied") || says("authentication failures")) {
    remedy =
        "the host refused the key; name another with -i, load one with ssh-add, or install it: ssh-copy-id " + login;
  } else if (says("IDENTIFICATION HAS CHANGED")) {
    remedy = "the host's key has changed; if you know why, forget the old one: ssh-keygen -R " + host.name;
  } else if (says("Host key verification failed")) {
    remedy = fmt::format("the host's key is not known yet; check and accept it once: ssh {} true", login);
  } else if (says("Could not resolve")) {
    remedy = "check the name's spelling, or give the host's address";
  } else if (says("Connection refused")) {
    remedy = "start sshd there, or give its port with -p";
  } else if (says("timed out") || says("No route") || says("unreachable")) {
    remedy = "check that the host is up, and that no firewall is in the way";
  }
  return fmt::format("ssh to {} failed: {}\n    {}", host.name, last, remedy);
}

RemoteFacts parse_facts(std::string_view rest_of_line) {
  std::vector<std::string> words = cli::split(cli::trimmed(rest_of_line), ' ');
  words.resize(4);
  return {words[0], words[1], words[3]};
}

std::vector<std::string> addresses_of(const job::RemoteSpec::Node& listed, const RemoteFacts& to,
                                      const RemoteFacts& from) {
  std::vector<std::string> addresses;
  const std::string& used = listed.is_local ? from.control_address : to.own_address;
  for (const std::string& each : {used, listed.host.name, to.hostname}) {
    const bool is_usable = config::is_host(each) && !idist::is_loopback(each);
    if (is_usable && std::ranges::count(addresses, each) == 0) addresses.push_back(each);
  }
  // Nodes that share one machine need no other.
  if (from.hostname == to.hostname || addresses.empty()) addresses.emplace_back("127.0.0.1");
  return addresses;
}

}  // namespace idistrun::control
