// The bytes that processes have moved over TCP, which /proc/PID/io leaves out when they use send() and recv().
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>

namespace idistrun::process {

class TcpTraffic {
 public:
  struct Bytes {
    double received = 0;
    double sent = 0;
  };

  // Reads the counters of all connections in this network namespace. There are none on a kernel without sock_diag.
  TcpTraffic();

  // Over the connections that it has open now.
  Bytes of(pid_t pid) const;

 private:
  void read_family(int netlink, std::uint8_t family);

  std::map<std::uint64_t, Bytes> by_inode_;
};

}  // namespace idistrun::process
