#include "runtime/bootstrap/announcement.hpp"

#include <sys/stat.h>

#include <cstring>
#include <fstream>
#include <idist/context.hpp>
#include <idist/detail/transport.hpp>
#include <idist/error.hpp>
#include <thread>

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
  std::ifstream status("/proc/" + std::to_string(*peer) + "/stat");
  std::string field;
  std::getline(status, field, ')');
  for (int number = 3; number <= 22; ++number) status >> field;
  return hostname() + " " + std::to_string(*peer) + " " + field;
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

Endpoint horovod_store() {
  const auto host = environment_variable("HOROVOD_GLOO_RENDEZVOUS_ADDR");
  const auto port = environment_variable("HOROVOD_GLOO_RENDEZVOUS_PORT");
  if (const auto endpoint = host && port ? parse_endpoint(*host + ":" + *port) : std::nullopt) return *endpoint;
  throw Error(std::string("HOROVOD_RANK is set but HOROVOD_GLOO_RENDEZVOUS_") + (host ? "PORT" : "ADDR") +
              " is missing or malformed" + remedy);
}

}  // namespace

Announcement::Announcement(const Placement& placement, std::chrono::milliseconds timeout)
    : placement_(placement), timeout_(timeout) {
  // A process may make one context after another, and must not be sent to the last one's store.
  static int announcements = 0;
  const std::string number = std::to_string(++announcements);
  if (placement.step) {
    beacon_name_ = placement.step->name + "." + number;
    medium_ =
        "a port of " + placement.step->hosts.front() + " near " + std::to_string(slurm::ports_for(beacon_name_)[0]);
  } else if (placement.launcher == LauncherKind::Horovod) {
    horovod_key_ = "/idist/address_" + number;
    medium_ = "horovodrun's store at " + horovod_store().text();
  } else if (placement.is_one_node()) {
    file_ = private_folder() / file_name_for(placement.launcher);
    medium_ = file_;
  } else if (mpi_fits(placement.launcher)) {
    medium_ = "MPI";
  } else if (placement.launcher == LauncherKind::OpenMpi) {
    file_ = std::filesystem::absolute(file_name_for(placement.launcher));
    medium_ = file_.string() + ", in a folder that all nodes must share";
  } else {
    throw Error(std::string("idist was built without this launcher's MPI, so nodes cannot find each other") + remedy);
  }
}

Announcement::~Announcement() {
  if (wrote_file_) ::unlink(file_.c_str());
}

Endpoint Announcement::share(const Endpoint& endpoint) {
  const auto deadline = std::chrono::steady_clock::now() + timeout_;
  for (auto pause = 2ms;; pause = std::min(2 * pause, 200ms)) {
    const auto text = placement_.step         ? through_beacon(endpoint)
                      : !file_.empty()        ? through_file(endpoint.text())
                      : !horovod_key_.empty() ? through_horovod(endpoint.text())
                                              : through_mpi(endpoint.text());
    if (const auto announced = text ? parse_endpoint(*text) : std::nullopt) return *announced;
    if (std::chrono::steady_clock::now() > deadline) {
      throw CommunicationError("initialize timed out: rank 0 did not announce its address through " + medium_);
    }
    std::this_thread::sleep_for(pause);
  }
}

// The store is at the host name that reached the beacon, since rank 0 cannot know which of its addresses others reach.
std::optional<std::string> Announcement::through_beacon(const Endpoint& endpoint) {
  const std::string host = placement_.is_one_node() ? endpoint.host : placement_.step->hosts.front();
  if (placement_.rank == 0) {
    beacon_.emplace(endpoint.host, beacon_name_, endpoint.port);
    return Endpoint{host, endpoint.port}.text();
  }
  const auto port = Beacon::read(host, beacon_name_);
  return port ? std::optional(Endpoint{host, *port}.text()) : std::nullopt;
}

std::string Announcement::through_mpi(const std::string& text) const {
  Placement placement = placement_;
  std::string padded = text;
  padded.resize(max_announcement_bytes);
  const at::Tensor buffer = copy_of(padded.data(), padded.size(), at::kByte);
  join_mpi(placement, timeout_).broadcast({.verb = Verb::Initialize}, buffer, 0).wait();
  return static_cast<const char*>(buffer.const_data_ptr());
}

std::optional<std::string> Announcement::through_file(const std::string& text) {
  if (placement_.rank != 0) {
    std::string line;
    std::ifstream in(file_);
    // A line without its end is still being written.
    return std::getline(in, line) && !in.eof() ? std::optional(line) : std::nullopt;
  }
  wrote_file_ = true;
  if (!(std::ofstream(file_) << text << '\n' << std::flush)) {
    throw Error("cannot write " + file_.string() + ": " + std::strerror(errno) + remedy);
  }
  return text;
}

// HTTP/1.0, so the reply is not chunked and ends with the connection.
std::optional<std::string> Announcement::through_horovod(const std::string& text) const {
  const bool writes = placement_.rank == 0;
  const std::string body = writes ? text : "";
  const std::string request = (writes ? "PUT " : "GET ") + horovod_key_ +
                              " HTTP/1.0\r\nContent-Length: " + std::to_string(body.size()) + "\r\n\r\n" + body;
  const std::string reply = converse(horovod_store(), request, max_reply_bytes, 30s);
  const std::size_t head = reply.find("\r\n\r\n");
  if (head == std::string::npos || reply.find(" 200") != reply.find(' ')) return std::nullopt;
  return writes ? text : reply.substr(head + 4);
}

}  // namespace idist::detail
