// A ByteStream that puts Mbed TLS on top of a plain one.
#include <fmt/format.h>
#include <mbedtls/error.h>
#include <mbedtls/ssl.h>
#include <mbedtls/version.h>
#include <psa/crypto.h>

#include <algorithm>
#include <array>
#include <exception>

#include "rendezvous/registry/byte_stream.hpp"

namespace idistrun::registry {
namespace {

constexpr std::array system_authorities{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                                        "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"};

std::string tls_error(int code) {
  std::array<char, 200> text{};
  mbedtls_strerror(code, text.data(), text.size());
  return text.data();
}

int random_bytes(void* /*context*/, unsigned char* bytes, std::size_t size) {
  return psa_generate_random(bytes, size) == PSA_SUCCESS ? 0 : MBEDTLS_ERR_SSL_NO_RNG;
}

void check(int code, const std::string& action) {
  if (code < 0) throw RegistryError(fmt::format("cannot {}: {}", action, tls_error(code)), true);
}

struct TlsStream final : ByteStream {
  TlsStream() {
    mbedtls_x509_crt_init(&authorities);
    mbedtls_x509_crt_init(&certificate);
    mbedtls_pk_init(&key);
    mbedtls_ssl_config_init(&config);
    mbedtls_ssl_init(&session);
  }
  TlsStream(const TlsStream&) = delete;
  ~TlsStream() override {
    mbedtls_ssl_free(&session);
    mbedtls_ssl_config_free(&config);
    mbedtls_pk_free(&key);
    mbedtls_x509_crt_free(&certificate);
    mbedtls_x509_crt_free(&authorities);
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
      throw RegistryError("this machine trusts no authority; name one with --rdzv-conf ca_cert=FILE", true);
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

  void shake_hands(const std::string& host, Clock::time_point deadline) {
    check(mbedtls_ssl_setup(&session, &config), "start TLS");
    check(mbedtls_ssl_set_hostname(&session, host.c_str()), "start TLS");
    mbedtls_ssl_set_bio(&session, this, transfer<const unsigned char>, transfer<unsigned char>, nullptr);
    drive([this] { return mbedtls_ssl_handshake(&session); }, deadline);
  }

  void send(std::string_view bytes, Clock::time_point deadline) override {
    const auto write = [&] {
      return mbedtls_ssl_write(&session, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    };
    while (!bytes.empty()) bytes.remove_prefix(drive(write, deadline));
  }

  std::size_t receive(std::span<char> buffer, Clock::time_point deadline) override {
    const auto read = [&] {
      const int code = mbedtls_ssl_read(&session, reinterpret_cast<unsigned char*>(buffer.data()), buffer.size());
      return code == MBEDTLS_ERR_SSL_PEER_CLOSE_NOTIFY ? 0 : code;
    };
    return drive(read, deadline);
  }

  std::string own_address() const override { return plain->own_address(); }

  // How Mbed TLS sends (const bytes) and receives. An exception must not pass through its C code.
  template <typename Byte>
  static int transfer(void* context, Byte* bytes, std::size_t size) {
    TlsStream& self = *static_cast<TlsStream*>(context);
    try {
      if constexpr (std::is_const_v<Byte>) {
        self.plain->send({reinterpret_cast<const char*>(bytes), size}, self.step_deadline);
      } else {
        size = self.plain->receive({reinterpret_cast<char*>(bytes), size}, self.step_deadline);
      }
      return static_cast<int>(size);
    } catch (...) {
      self.plain_error = std::current_exception();
      return MBEDTLS_ERR_SSL_INTERNAL_ERROR;
    }
  }

  int drive(const std::function<int()>& step, Clock::time_point deadline) {
    step_deadline = deadline;
    int code = MBEDTLS_ERR_SSL_WANT_READ;  // it also means that a record held no data
    while (code == MBEDTLS_ERR_SSL_WANT_READ) code = step();
    if (code >= 0) return code;
    if (plain_error) std::rethrow_exception(plain_error);
    throw explain(code);
  }

  RegistryError explain(int code) const {
    if (code == MBEDTLS_ERR_X509_CERT_VERIFY_FAILED) {
      std::array<char, 500> text{};
      mbedtls_x509_crt_verify_info(text.data(), text.size(), "", mbedtls_ssl_get_verify_result(&session));
      const std::string_view reasons(text.data());
      return RegistryError(
          fmt::format("its certificate is refused ({}); call it by a name in the certificate, and name its "
                      "authority with --rdzv-conf ca_cert=FILE",
                      reasons.substr(0, reasons.find('\n'))),
          true);
    }
    if (code == MBEDTLS_ERR_SSL_FATAL_ALERT_MESSAGE) {
      return RegistryError(
          "it ended the TLS session; if it wants a client's certificate, give one that it trusts with --rdzv-conf "
          "ssl_cert=FILE,ssl_cert_key=FILE",
          true);
    }
    if (code == MBEDTLS_ERR_SSL_INVALID_RECORD || code == MBEDTLS_ERR_SSL_CONN_EOF) {
      return RegistryError("it does not answer in TLS; if it serves plain HTTP, leave out protocol=https",
                           code == MBEDTLS_ERR_SSL_INVALID_RECORD);
    }
    return RegistryError(tls_error(code));
  }

  mbedtls_x509_crt authorities{};
  mbedtls_x509_crt certificate{};
  mbedtls_pk_context key{};
  mbedtls_ssl_config config{};
  mbedtls_ssl_context session{};
  std::unique_ptr<ByteStream> plain;
  std::exception_ptr plain_error;
  Clock::time_point step_deadline;
};

}  // namespace

std::unique_ptr<ByteStream> connect_tls(const std::string& host, int port, const TlsFiles& files,
                                        Clock::time_point deadline) {
  auto stream = std::make_unique<TlsStream>();
  stream->load(files);
  stream->plain = connect_tcp(host, port, deadline);
  stream->shake_hands(host, deadline);
  return stream;
}

}  // namespace idistrun::registry
