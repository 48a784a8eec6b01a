#include "rendezvous/registry/connection.hpp"

#include <fmt/format.h>
#include <mbedtls/error.h>
#include <mbedtls/net_sockets.h>
#include <mbedtls/ssl.h>
#include <mbedtls/version.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <psa/crypto.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include "runtime/base/loopback.hpp"

namespace idistrun::registry {
namespace {

constexpr std::array system_authorities{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                                        "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"};

[[noreturn]] void fail_with(int error) { throw Failure(std::generic_category().message(error)); }

bool is_ready(int socket, short events, Clock::time_point deadline) {
  pollfd entry{.fd = socket, .events = events};
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    const int count = poll(&entry, 1, static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, INT32_MAX)));
    if (count >= 0 || errno != EINTR) return count > 0;
  }
}

void await(int socket, short events, Clock::time_point deadline) {
  if (!is_ready(socket, events, deadline)) throw Failure("no answer in time");
}

idist::Descriptor dial(const std::string& host, int port, Clock::time_point deadline) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int code = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list); code != 0) {
    throw Failure(gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, freeaddrinfo);
  int error = 0;
  for (const addrinfo* each = list; each; each = each->ai_next) {
    idist::Descriptor socket(::socket(each->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    error = socket && connect(socket.get(), each->ai_addr, each->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      const auto limit = each->ai_next ? deadline - (deadline - Clock::now()) / 2 : deadline;
      socklen_t size = sizeof error;
      error = ETIMEDOUT;
      if (is_ready(socket.get(), POLLOUT, limit)) getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
    if (error != 0) continue;
    const int on = 1;
    setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return socket;
  }
  fail_with(error);
}

std::string tls_error(int code) {
  std::array<char, 200> text{};
  mbedtls_strerror(code, text.data(), text.size());
  return text.data();
}

int random_bytes(void* /*context*/, unsigned char* bytes, std::size_t size) {
  return psa_generate_random(bytes, size) == PSA_SUCCESS ? 0 : MBEDTLS_ERR_SSL_NO_RNG;
}

}  // namespace

struct Connection::Tls {
  Tls() {
    mbedtls_x509_crt_init(&authorities);
    mbedtls_x509_crt_init(&certificate);
    mbedtls_pk_init(&key);
    mbedtls_ssl_config_init(&config);
    mbedtls_ssl_init(&session);
  }
  Tls(const Tls&) = delete;
  ~Tls() {
    mbedtls_ssl_free(&session);
    mbedtls_ssl_config_free(&config);
    mbedtls_pk_free(&key);
    mbedtls_x509_crt_free(&certificate);
    mbedtls_x509_crt_free(&authorities);
  }

  static void check(int code, const std::string& action) {
    if (code < 0) throw Failure(fmt::format("cannot {}: {}", action, tls_error(code)), true);
  }

  void load(const TlsFiles& files) {
    check(psa_crypto_init(), "start TLS");
    check(mbedtls_ssl_config_defaults(&config, MBEDTLS_SSL_IS_CLIENT, MBEDTLS_SSL_TRANSPORT_STREAM,
                                      MBEDTLS_SSL_PRESET_DEFAULT),
          "start TLS");
    mbedtls_ssl_conf_rng(&config, random_bytes, nullptr);
    mbedtls_ssl_conf_authmode(&config, MBEDTLS_SSL_VERIFY_REQUIRED);
    const auto add = [this](const char* path) { return mbedtls_x509_crt_parse_file(&authorities, path); };
    if (!files.authority.empty()) {
      check(add(files.authority.c_str()), "read the certificate in " + files.authority);
    } else if (std::ranges::none_of(system_authorities, [&](const char* path) { return add(path) >= 0; })) {
      throw Failure("this machine trusts no authority; name one with --rdzv-conf ca_cert=FILE", true);
    }
    mbedtls_ssl_conf_ca_chain(&config, &authorities, nullptr);
    if (files.certificate.empty()) return;

    check(mbedtls_x509_crt_parse_file(&certificate, files.certificate.c_str()),
          "read the certificate in " + files.certificate);
    const std::string& path = files.key.empty() ? files.certificate : files.key;
#if MBEDTLS_VERSION_MAJOR >= 3
    check(mbedtls_pk_parse_keyfile(&key, path.c_str(), nullptr, random_bytes, nullptr), "read the key in " + path);
#else
    check(mbedtls_pk_parse_keyfile(&key, path.c_str(), nullptr), "read the key in " + path);
#endif
    check(mbedtls_ssl_conf_own_cert(&config, &certificate, &key), "use " + path);
  }

  void shake_hands(const std::string& host, int descriptor, Clock::time_point deadline) {
    socket.fd = descriptor;
    check(mbedtls_ssl_setup(&session, &config), "start TLS");
    check(mbedtls_ssl_set_hostname(&session, host.c_str()), "start TLS");
    mbedtls_ssl_set_bio(&session, &socket, mbedtls_net_send, mbedtls_net_recv, nullptr);
    drive([this] { return mbedtls_ssl_handshake(&session); }, deadline);
  }

  int drive(const std::function<int()>& step, Clock::time_point deadline) {
    while (true) {
      const int code = step();
      if (code >= 0) return code;
      if (code != MBEDTLS_ERR_SSL_WANT_READ && code != MBEDTLS_ERR_SSL_WANT_WRITE) throw explain(code);
      await(socket.fd, code == MBEDTLS_ERR_SSL_WANT_READ ? POLLIN : POLLOUT, deadline);
    }
  }

  Failure explain(int code) const {
    if (code == MBEDTLS_ERR_X509_CERT_VERIFY_FAILED) {
      std::array<char, 500> text{};
      mbedtls_x509_crt_verify_info(text.data(), text.size(), "", mbedtls_ssl_get_verify_result(&session));
      const std::string_view reasons(text.data());
      return Failure(fmt::format("its certificate is refused ({}); call it by a name in the certificate, and name its "
                                 "authority with --rdzv-conf ca_cert=FILE",
                                 reasons.substr(0, reasons.find('\n'))),
                     true);
    }
    if (code == MBEDTLS_ERR_SSL_FATAL_ALERT_MESSAGE) {
      return Failure(
          "it ended the TLS session; if it wants a client's certificate, give one that it trusts with --rdzv-conf "
          "ssl_cert=FILE,ssl_cert_key=FILE",
          true);
    }
    if (code == MBEDTLS_ERR_SSL_INVALID_RECORD || code == MBEDTLS_ERR_SSL_CONN_EOF) {
      return Failure("it does not answer in TLS; if it serves plain HTTP, leave out protocol=https",
                     code == MBEDTLS_ERR_SSL_INVALID_RECORD);
    }
    return Failure(tls_error(code));
  }

  mbedtls_x509_crt authorities{};
  mbedtls_x509_crt certificate{};
  mbedtls_pk_context key{};
  mbedtls_ssl_config config{};
  mbedtls_ssl_context session{};
  mbedtls_net_context socket{};
};

Connection::Connection(const std::string& host, int port, const std::optional<TlsFiles>& tls,
                       Clock::time_point deadline) {
  if (tls) {
    tls_ = std::make_unique<Tls>();
    tls_->load(*tls);
  }
  socket_ = dial(host, port, deadline);
  if (tls_) tls_->shake_hands(host, socket_.get(), deadline);
}

Connection::~Connection() = default;

void Connection::send(std::string_view bytes, Clock::time_point deadline) {
  while (!bytes.empty()) {
    const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
    if (tls_) {
      bytes.remove_prefix(tls_->drive([&] { return mbedtls_ssl_write(&tls_->session, data, bytes.size()); }, deadline));
      continue;
    }
    await(socket_.get(), POLLOUT, deadline);
    const ssize_t size = ::send(socket_.get(), data, bytes.size(), MSG_NOSIGNAL);
    if (size < 0 && errno != EAGAIN) fail_with(errno);
    bytes.remove_prefix(std::max<ssize_t>(size, 0));
  }
}

std::size_t Connection::receive(std::span<char> buffer, Clock::time_point deadline) {
  auto* data = reinterpret_cast<unsigned char*>(buffer.data());
  if (tls_) {
    const auto read = [&] {
      const int code = mbedtls_ssl_read(&tls_->session, data, buffer.size());
      return code == MBEDTLS_ERR_SSL_PEER_CLOSE_NOTIFY ? 0 : code;
    };
    return tls_->drive(read, deadline);
  }
  while (true) {
    await(socket_.get(), POLLIN, deadline);
    if (const ssize_t size = recv(socket_.get(), data, buffer.size(), 0); size >= 0) return size;
    if (errno != EAGAIN) fail_with(errno);
  }
}

std::string Connection::own_address() const {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  std::array<char, NI_MAXHOST> text{};
  if (getsockname(socket_.get(), address, &size) != 0) return "";
  if (getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) return "";
  const std::string found = text.data();
  return idist::is_loopback(found) ? "" : found;
}

}  // namespace idistrun::registry
