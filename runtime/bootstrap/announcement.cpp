#include "runtime/bootstrap/announcement.hpp"

#include <sys/stat.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <idist/context.hpp>
#include <idist/detail/transport.hpp>
#include <idist/error.hpp>
#include <thread>

#include "runtime/base/proc_files.hpp"
#include "runtime/base/unix_socket.hpp"
#include "runtime/bootstrap/backend_choice.hpp"
#include "runtime/bootstrap/network.hpp"

namespace idist::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_announcement_bytes = 256;
constexpr std::size_t max_reply_bytes = 4096;
constexpr const char* remedy = "; set MASTER_ADDR and MASTER_PORT to rank 0's host and a free port";

// Hydra has no job id, but one of its processes made the PMI socket of every rank on this node.
std::string hydra_proxy() {
  const int socket = static_cast<int>(std::strtol(environment_variable("PMI_FD").value_or("-1").c_str(), nullptr, 10));
  const std::optional<pid_t> peer = unix_socket::own_peer(socket);
  if (!peer) {
    throw Error(std::string("PMI_RANK is set but PMI_FD is no socket, so the ranks cannot find each other") + remedy);
  }
  // Its start time, field 22, tells it from an earlier process with the same pid.
  return c10::str(hostname(), " ", *peer, " ", proc_files::stat_field(std::to_string(*peer), 22));
}

std::string file_name_for(LauncherKind launcher) {
  std::string job;
  if (launcher == LauncherKind::Pmi) {
    job = hydra_proxy();
  } else {
    for (const char* name : {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"}) {
      job += environment_variable(name).value_or("");
    }
    if (job.empty())
      throw Error(std::string("PMIX_NAMESPACE is not set, so the ranks cannot find each other") + remedy);
  }
  return ".idist-" + std::to_string(std::hash<std::string>()(job));
}

std::filesystem::path private_folder() {
  std::string folder = environment_variable("TMPDIR").value_or("/tmp") + "/idist-" + std::to_string(::geteuid());
  ::mkdir(folder.c_str(), S_IRWXU);
  struct stat status{};
  if (::lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != ::geteuid() ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    throw Error("cannot make " + folder + " a folder that only this user can write to; set TMPDIR to another place");
  }
  return folder;
}

Announcement through_file(const Placement& placement, const std::filesystem::path& file, const std::string& note = "") {
  const auto read = [file](const Endpoint&) {
    std::string line;
    std::ifstream in(file);
    // A line without its end is still being written.
    return std::getline(in, line) && !in.eof() ? line : "";
  };
  if (placement.rank != 0) return {file.string() + note, read};
  const std::shared_ptr<void> removal(nullptr, [file](void*) { ::unlink(file.c_str()); });
  const auto write = [file, removal](const Endpoint& endpoint) {
    if (std::ofstream(file) << endpoint.text() << '\n' << std::flush) return endpoint.text();
    throw Error("cannot write " + file.string() + ": " + std::strerror(errno) + remedy);
  };
  return {file.string() + note, write};
}

Announcement through_horovod(const Placement& placement, const std::string& key) {
  const auto host = environment_variable("HOROVOD_GLOO_RENDEZVOUS_ADDR");
  const auto port = environment_variable("HOROVOD_GLOO_RENDEZVOUS_PORT");
  const auto store = host && port ? parse_endpoint(*host + ":" + *port) : std::nullopt;
  if (!store) {
    throw Error(std::string("HOROVOD_RANK is set but HOROVOD_GLOO_RENDEZVOUS_") + (host ? "PORT" : "ADDR") +
                " is missing or malformed" + remedy);
  }
  // HTTP/1.0, so the reply is not chunked and ends with the connection.
  const auto exchange = [store, key, writes = placement.rank == 0](const Endpoint& endpoint) -> std::string {
    const std::string body = writes ? endpoint.text() : "";
    const std::string request =
        c10::str(writes ? "PUT " : "GET ", key, " HTTP/1.0\r\nContent-Length: ", body.size(), "\r\n\r\n", body);
    const std::string reply = converse(*store, request, max_reply_bytes, 30s);
    const std::size_t head = reply.find("\r\n\r\n");
    if (head == std::string::npos || reply.find(" 200") != reply.find(' ')) return "";
    return writes ? body : reply.substr(head + 4);
  };
  return {"horovodrun's store at " + store->text(), exchange};
}

Announcement through_mpi(const Placement& placement, std::chrono::milliseconds timeout) {
  const auto exchange = [own = placement, timeout](const Endpoint& endpoint) mutable -> std::string {
    std::string padded = endpoint.text();
    padded.resize(max_announcement_bytes);
    const at::Tensor buffer = copy_of(padded.data(), padded.size(), at::kByte);
    join_mpi(own, timeout).broadcast({.verb = Verb::Initialize}, buffer, 0).wait();
    return static_cast<const char*>(buffer.const_data_ptr());
  };
  return {"MPI", exchange};
}

// Tells any caller on which port a job's store is, from one of a few ports that follow from the job's name.
// Callers send nothing, so another job or program that has one of those ports is neither harmed nor taken for ours.
class Beacon {
 public:
  // Listens on loopback if the store's host names it, else on all addresses. Throws Error if every port is taken.
  Beacon(const Endpoint& store, const std::string& name) {
    const std::vector<int> ports = slurm::ports_for(name);
    for (std::size_t i = 0; !listener_; ++i) {
      try {
        Endpoint endpoint{store.host, ports[i]};
        listener_ = listen_at(endpoint);
      } catch (const Error&) {
        if (i + 1 == ports.size()) throw;
      }
    }
    thread_ = std::jthread([this, text = name + ":" + std::to_string(store.port)] { answer(text); });
  }
  ~Beacon() { ::shutdown(listener_.get(), SHUT_RDWR); }  // which makes accept fail with EINVAL

  // The store's endpoint as text, or nothing if no beacon of that name answers yet.
  static std::string read(const std::string& host, const std::string& name) {
    for (const int port : slurm::ports_for(name)) {
      try {
        const auto heard = parse_endpoint(converse({host, port}, "", max_announcement_bytes, 2s));
        if (heard && heard->host == name) return Endpoint{host, heard->port}.text();
      } catch (const CommunicationError&) {
        continue;
      }
    }
    return "";
  }

 private:
  void answer(const std::string& text) const {
    while (true) {
      const Descriptor caller(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (caller) {
        ::send(caller.get(), text.data(), text.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
      } else if (errno == EINVAL) {
        return;
      } else {
        std::this_thread::sleep_for(10ms);
      }
    }
  }

  Descriptor listener_;
  std::jthread thread_;
};

// The store is at the host name that reached the beacon, since rank 0 cannot know which of its addresses others reach.
Announcement through_beacon(const Placement& placement, const std::string& name) {
  const auto exchange = [placement, name,
                         beacon = std::make_shared<std::optional<Beacon>>()](const Endpoint& endpoint) {
    const std::string host = placement.is_one_node() ? endpoint.host : placement.step->hosts.front();
    if (placement.rank != 0) return Beacon::read(host, name);
    beacon->emplace(endpoint, name);
    return Endpoint{host, endpoint.port}.text();
  };
  return {c10::str("a port of ", placement.step->hosts.front(), " near ", slurm::ports_for(name)[0]), exchange};
}

}  // namespace

Announcement Announcement::choose(const Placement& placement, std::chrono::milliseconds timeout) {
  // A process may make one context after another, and must not be sent to the last one's store.
  static int announcements = 0;
  const std::string number = std::to_string(++announcements);
  const LauncherKind launcher = placement.launcher;
  if (placement.step) return through_beacon(placement, placement.step->name + "." + number);
  if (launcher == LauncherKind::Horovod) return through_horovod(placement, "/idist/address_" + number);
  if (placement.is_one_node()) return through_file(placement, private_folder() / file_name_for(launcher));
  if (mpi_fits(launcher)) return through_mpi(placement, timeout);
  if (launcher != LauncherKind::OpenMpi) {
    throw Error(std::string("idist was built without this launcher's MPI, so nodes cannot find each other") + remedy);
  }
  const std::filesystem::path file = std::filesystem::absolute(file_name_for(launcher));
  return through_file(placement, file, ", in a folder that all nodes must share");
}

Endpoint Announcement::share(const Endpoint& endpoint, std::chrono::milliseconds timeout) const {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  for (auto pause = 2ms;; pause = std::min(2 * pause, 200ms)) {
    if (const auto announced = parse_endpoint(exchange(endpoint))) return *announced;
    if (std::chrono::steady_clock::now() > deadline) {
      throw CommunicationError("initialize timed out: rank 0 did not announce its address through " + medium);
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace idist::detail
