// libpmix reads each caller's greeting before it takes the next, so one that stays silent would stall the job. With
// TCP's signature option, the kernel drops the calls of all who lack a key, and libpmix never hears of them.
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstdint>
#include <string_view>

namespace idistrun::pmix {

// For both ends, before they connect. It does nothing to other descriptors, or on a kernel without the option.
inline void sign_segments(int socket, std::string_view key) {
  tcp_md5sig signature{};
  signature.tcpm_addr.ss_family = AF_INET;
  signature.tcpm_flags = TCP_MD5SIG_FLAG_PREFIX;  // of length 0, since a caller can choose its address
  signature.tcpm_keylen =
      static_cast<std::uint16_t>(key.copy(reinterpret_cast<char*>(signature.tcpm_key), sizeof signature.tcpm_key));
  setsockopt(socket, IPPROTO_TCP, TCP_MD5SIG_EXT, &signature, sizeof signature);
}

}  // namespace idistrun::pmix
