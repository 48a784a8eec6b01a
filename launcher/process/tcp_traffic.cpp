#include "launcher/process/tcp_traffic.hpp"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <filesystem>

#include "runtime/base/descriptor.hpp"

namespace idistrun::process {
namespace {

// The kernel's tcp_info goes on where glibc's ends, and its header cannot be included beside that one.
struct TcpCounters {
  std::array<char, offsetof(tcp_info, tcpi_total_retrans) + sizeof(std::uint32_t)> as_in_glibc;
  std::uint64_t pacing_rate, max_pacing_rate, bytes_acked, bytes_received;
};

}  // namespace

TcpTraffic::TcpTraffic() {
  const idist::Descriptor netlink(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  read_family(netlink.get(), AF_INET);
  read_family(netlink.get(), AF_INET6);
}

void TcpTraffic::read_family(int netlink, std::uint8_t family) {
  const struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP},
            {family, IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), 0, 1 << TCP_ESTABLISHED}};
  if (send(netlink, &request, sizeof request, 0) < 0) return;
  // Each read has the kernel prepare the next part.
  alignas(nlmsghdr) std::array<char, 32768> buffer;
  for (ssize_t size = 0; (size = recv(netlink, buffer.data(), buffer.size(), MSG_DONTWAIT)) > 0;) {
    for (auto* header = reinterpret_cast<nlmsghdr*>(buffer.data()); NLMSG_OK(header, size);
         header = NLMSG_NEXT(header, size)) {
      if (header->nlmsg_type != SOCK_DIAG_BY_FAMILY) return;
      auto* connection = static_cast<inet_diag_msg*>(NLMSG_DATA(header));
      int rest = static_cast<int>(NLMSG_PAYLOAD(header, sizeof *connection));
      for (auto* part = reinterpret_cast<rtattr*>(connection + 1); RTA_OK(part, rest); part = RTA_NEXT(part, rest)) {
        TcpCounters counters{};
        if (part->rta_type != INET_DIAG_INFO || RTA_PAYLOAD(part) < sizeof counters) continue;
        std::memcpy(&counters, RTA_DATA(part), sizeof counters);
        by_inode_[connection->idiag_inode] = {static_cast<double>(counters.bytes_received),
                                              static_cast<double>(counters.bytes_acked)};
      }
    }
  }
}

TcpTraffic::Bytes TcpTraffic::of(pid_t pid) const {
  namespace fs = std::filesystem;
  constexpr std::string_view prefix = "socket:[";
  Bytes sum;
  std::error_code error, ignored;
  for (fs::directory_iterator each("/proc/" + std::to_string(pid) + "/fd", error); !error && each != fs::end(each);
       each.increment(error)) {
    const std::string target = fs::read_symlink(*each, ignored);
    if (!target.starts_with(prefix)) continue;
    const auto found = by_inode_.find(std::strtoull(&target[prefix.size()], nullptr, 10));
    if (found == by_inode_.end()) continue;
    sum.received += found->second.received;
    sum.sent += found->second.sent;
  }
  return sum;
}

}  // namespace idistrun::process
