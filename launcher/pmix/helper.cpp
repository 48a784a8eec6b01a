#include "launcher/pmix/helper.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <mutex>
#include <numeric>
#include <random>
#include <ranges>
#include <stdexcept>

#include "launcher/cli/settings.hpp"
#include "launcher/cli/text.hpp"
#include "launcher/pmix/abi.hpp"
#include "launcher/pmix/messages.hpp"
#include "launcher/pmix/port_key.hpp"
#include "runtime/base/bytes.hpp"

namespace idistrun::pmix {
namespace {

constexpr int channel = 3;
constexpr std::size_t layout_words = 5;
constexpr std::size_t log_limit = 65536;

template <class Done>
struct Awaited {
  Done done;
  void* context;
};

// libpmix calls the host on a thread of its own, with no pointer to our state.
std::mutex helper_mutex;  // for writes to the channel, and for what the agent has yet to answer, which it does in order
std::deque<Awaited<abi::Fenced>> open_fences;
std::deque<Awaited<abi::Done>> open_logs;

template <class Done>
void await(std::deque<Awaited<Done>>& queue, Done done, void* context) {
  const std::lock_guard lock(helper_mutex);
  queue.push_back({done, context});
}

template <class Done>
Awaited<Done> take_oldest(std::deque<Awaited<Done>>& queue) {
  const std::lock_guard lock(helper_mutex);
  const Awaited<Done> oldest = queue.at(0);
  queue.pop_front();
  return oldest;
}

void tell_agent(const Message& message) {
  const std::string bytes = encode(message);
  const std::lock_guard lock(helper_mutex);
  for (std::size_t sent = 0; sent < bytes.size();) {
    const ssize_t size = send(channel, &bytes[sent], bytes.size() - sent, MSG_NOSIGNAL);
    if (size < 0) _exit(0);
    sent += size;
  }
}

// The agent has this before the client has its answer, and so before the client can exit.
abi::Status on_finalized(const abi::Process* process, void* /*object*/, abi::Done /*done*/, void* /*context*/) {
  tell_agent({Message::Kind::finalized, static_cast<int>(process->rank)});
  return abi::done_at_once;
}

// The client gets no answer, and waits to be killed.
abi::Status on_aborted(const abi::Process* process, void* /*object*/, int code, const char* /*text*/,
                       abi::Process* /*targets*/, std::size_t /*target_count*/, abi::Done /*done*/, void* /*context*/) {
  tell_agent({Message::Kind::aborted, static_cast<int>(process->rank), code});
  return abi::success;
}

// Only the calls for dynamic processes make fences of some ranks.
abi::Status on_fence(const abi::Process* members, std::size_t member_count, const abi::Info* /*info*/,
                     std::size_t /*info_count*/, char* data, std::size_t size, abi::Fenced done, void* context) {
  if (member_count != 1 || members->rank != abi::every_rank) return abi::not_supported;
  await(open_fences, done, context);
  tell_agent({.kind = Message::Kind::fence, .data = std::string(data, data + size)});
  return abi::success;
}

// Open MPI 5 prints its errors this way. libpmix holds a lock that `done` takes, so that cannot be called from here.
void on_log(const abi::Process* process, const abi::Info* entries, std::size_t entry_count, const abi::Info* /*info*/,
            std::size_t /*info_count*/, abi::Done done, void* context) {
  std::string text;
  for (const abi::Info& entry : std::span(entries, entry_count)) {
    if (entry.type == abi::Type::string && entry.value.string) text += entry.value.string;
  }
  await(open_logs, done, context);
  tell_agent({.kind = Message::Kind::log,
              .rank = process ? static_cast<int>(process->rank) : -1,
              .data = text.substr(0, log_limit)});
}

void complete_log() {
  const auto [done, context] = take_oldest(open_logs);
  if (done) done(abi::success, context);
}

void complete_fence(std::string data) {
  const auto fence = take_oldest(open_fences);
  auto* kept = new std::string(std::move(data));
  const auto release = [](void* released) { delete static_cast<std::string*>(released); };
  fence.done(abi::success, kept->empty() ? nullptr : kept->data(), kept->size(), fence.context, release, kept);
}

// Its plug-ins look for its symbols in the global scope. The system's serves where the program's is out of our reach,
// as in a container.
void load(std::span<const std::string> libraries) {
  std::string reason = "the program has loaded none";
  for (const std::string& library : libraries) {
    if (!dlopen(library.c_str(), RTLD_LAZY | RTLD_GLOBAL)) reason = dlerror();
  }
  if (dlsym(RTLD_DEFAULT, "PMIx_server_init") || dlopen("libpmix.so.2", RTLD_LAZY | RTLD_GLOBAL)) return;
  throw std::runtime_error("cannot load libpmix: " + reason);
}

template <class Function>
Function* function_named(const char* name) {
  if (void* address = dlsym(RTLD_DEFAULT, name)) return reinterpret_cast<Function*>(address);
  throw std::runtime_error(fmt::format("libpmix has no {}", name));
}

// With a null callback, each of these calls returns only when it is done.
template <class Function, class... Arguments>
void call(const char* name, Arguments... arguments) {
  const abi::Status status = function_named<Function>(name)(arguments...);
  if (status == abi::success || status == abi::done_at_once) return;
  throw std::runtime_error(
      fmt::format("{} failed: {}", name, function_named<abi::ErrorString>("PMIx_Error_string")(status)));
}

abi::Info info_of(std::string_view key, abi::Type type) {
  abi::Info info{.type = type};
  key.copy(info.key.data(), info.key.size() - 1);
  return info;
}

// It points into `text`.
abi::Info text_info(std::string_view key, const std::string& text) {
  abi::Info info = info_of(key, abi::Type::string);
  info.value.string = text.c_str();
  return info;
}

abi::Info number_info(std::string_view key, int number) {
  abi::Info info = info_of(key, abi::Type::uint32);
  info.value.uint32 = number;
  return info;
}

abi::Info true_info(std::string_view key) {
  abi::Info info = info_of(key, abi::Type::flag);
  info.value.flag = true;
  return info;
}

void start_server(const Layout& layout) {
  static abi::Host host{.finalized = on_finalized, .aborted = on_aborted, .fence = on_fence, .log = on_log};
  std::array info{text_info("pmix.srvr.tmpdir", layout.folder), text_info("pmix.sys.tmpdir", layout.folder),
                  text_info("pmix.hname", layout.hostname)};
  call<abi::ServerInit>("PMIx_server_init", &host, info.data(), info.size());
}

// libpmix derives each rank's place from the two maps. It tells nodes apart by name, and two launchers may share a
// host, so the other nodes get names that no host has.
void register_job(const Layout& layout) {
  const int node_count = static_cast<int>(layout.node_sizes.size());
  std::vector<std::string> names, ranks;
  int size = 0;
  for (int node = 0; node < node_count; size += layout.node_sizes[node++]) {
    names.push_back(node == layout.node_rank ? layout.hostname : fmt::format("node_rank_{}", node));
    ranks.push_back(fmt::format("{}", fmt::join(std::views::iota(size, size + layout.node_sizes[node]), ",")));
  }
  const std::string node_map = fmt::format("{}", fmt::join(names, ","));
  const std::string process_map = fmt::format("{}", fmt::join(ranks, ";"));
  std::array info{number_info("pmix.job.size", size),
                  number_info("pmix.univ.size", size),
                  number_info("pmix.max.size", size),
                  number_info("pmix.num.nodes", node_count),
                  number_info("pmix.local.size", layout.node_size()),
                  number_info("pmix.appnum", 0),
                  text_info("pmix.lpeers", ranks.at(layout.node_rank)),
                  text_info("pmix.tmpdir", layout.folder),
                  true_info("pmix.tdir.rmclean"),
                  text_info("pmix.nmap", node_map),
                  text_info("pmix.pmap", process_map)};
  call<abi::RegisterNamespace>("PMIx_server_register_nspace", layout.name_space.c_str(), layout.node_size(),
                               info.data(), info.size(), nullptr, nullptr);
}

abi::Process process_of(const Layout& layout, int local_rank) {
  abi::Process process{.rank = static_cast<std::uint32_t>(layout.first_rank(layout.node_rank) + local_rank)};
  layout.name_space.copy(process.name_space.data(), process.name_space.size() - 1);
  return process;
}

// libpmix believes the user and group that a client claims. So these are a secret, which the agent writes into the
// greetings of the clients that it lets in. It is also the key of libpmix's port.
struct Credential {
  std::uint32_t user = std::random_device()();
  std::uint32_t group = std::random_device()();
};
static_assert(sizeof(Credential) == credential_size);

// libpmix does not say which descriptor it listens at, and this process has few.
void lock_port(const Credential& credential) {
  constexpr int most_descriptors = 256;
  for (int each = channel + 1; each < most_descriptors; ++each) sign_segments(each, idist::bytes_of(credential));
}

void register_clients(const Layout& layout, const Credential& credential) {
  for (int local_rank = 0; local_rank < layout.node_size(); ++local_rank) {
    const abi::Process process = process_of(layout, local_rank);
    call<abi::RegisterClient>("PMIx_server_register_client", &process, credential.user, credential.group, nullptr,
                              nullptr, nullptr);
  }
}

int server_port(const Layout& layout) {
  const abi::Process process = process_of(layout, 0);
  char** variables = nullptr;
  call<abi::SetupFork>("PMIx_server_setup_fork", &process, &variables);
  for (; variables && *variables; ++variables) {
    const std::string entry = *variables;
    if (entry.starts_with("PMIX_SERVER_URI3=")) return std::stoi(entry.substr(entry.rfind(':') + 1));
  }
  throw std::runtime_error("libpmix names no port; it must be release 3 or later");
}

Layout read_layout(std::span<const std::string> arguments) {
  struct stat descriptor{};
  if (arguments.size() < layout_words || fstat(channel, &descriptor) != 0 || !S_ISSOCK(descriptor.st_mode)) {
    throw cli::UsageError(fmt::format("{} is for idistrun's own use", helper_flag));
  }
  Layout layout{arguments[0], arguments[1], arguments[2], std::stoi(arguments[3])};
  for (const std::string& size : cli::split(arguments[4], ',')) layout.node_sizes.push_back(std::stoi(size));
  return layout;
}

}  // namespace

int Layout::first_rank(int node) const { return std::accumulate(node_sizes.begin(), node_sizes.begin() + node, 0); }

std::vector<std::string> helper_arguments(const Layout& layout, const std::vector<std::string>& libraries) {
  std::vector<std::string> words{layout.name_space, layout.folder, layout.hostname, std::to_string(layout.node_rank),
                                 fmt::format("{}", fmt::join(layout.node_sizes, ","))};
  words.insert(words.end(), libraries.begin(), libraries.end());
  return words;
}

void run_helper(std::span<const std::string> arguments) {
  const Layout layout = read_layout(arguments);
  // A scheduler signals every process of a job. Ranks that then save need their server until MPI_Finalize.
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, nullptr);
  prctl(PR_SET_NAME, "idistrun-pmix");

  load(arguments.subspan(layout_words));
  const Credential credential;
  start_server(layout);
  lock_port(credential);
  register_job(layout);
  register_clients(layout, credential);
  tell_agent({.kind = Message::Kind::ready, .number = server_port(layout), .data = idist::bytes_of(credential)});

  std::string bytes;
  std::array<char, 65536> buffer;
  for (ssize_t size = 0; (size = read(channel, buffer.data(), buffer.size())) > 0;) {
    bytes.append(buffer.data(), size);
    while (auto answer = take_message(bytes)) {
      answer->kind == Message::Kind::log ? complete_log() : complete_fence(std::move(answer->data));
    }
  }
  _exit(0);  // the agent removes the files
}

}  // namespace idistrun::pmix
