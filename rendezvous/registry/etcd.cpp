#include "rendezvous/registry/etcd.hpp"

#include <fmt/format.h>
#include <mbedtls/base64.h>

#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <nlohmann/json.hpp>

#include "runtime/base/loopback.hpp"

namespace idistrun::registry {
namespace {

namespace http = boost::beast::http;
using Json = nlohmann::json;

// gRPC's status codes.
constexpr int invalid_argument = 3;
constexpr int permission_denied = 7;
constexpr int unauthenticated = 16;
constexpr std::size_t quoted_limit = 200;
constexpr std::size_t reply_limit = 2 * entry_limit;

// A ByteStream as Beast's SyncReadStream.
struct ReplyReader {
  std::size_t read_some(const auto& buffers) {
    const boost::asio::mutable_buffer buffer = *boost::asio::buffer_sequence_begin(buffers);
    return stream.receive({static_cast<char*>(buffer.data()), buffer.size()}, deadline);
  }
  std::size_t read_some(const auto& buffers, boost::system::error_code& error) {
    const std::size_t size = read_some(buffers);
    error = size == 0 ? boost::asio::error::eof : boost::system::error_code();
    return size;
  }

  ByteStream& stream;
  Clock::time_point deadline;
};

struct HttpReply {
  unsigned status = 0;
  std::string body;
};

// Blocking requests to one member of the cluster, over a connection that is kept. Throws RegistryError.
class HttpClient {
 public:
  HttpClient(std::string host, int port, std::optional<TlsFiles> tls)
      : host_(std::move(host)), port_(port), tls_(std::move(tls)) {}

  // A POST, or with no body a GET. It is never sent twice, unless it `may_repeat`.
  HttpReply request(const std::string& path, const std::string& body, bool may_repeat, Clock::time_point deadline) {
    const std::string text =
        fmt::format("{} {} HTTP/1.1\r\nHost: {}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{}",
                    body.empty() ? "GET" : "POST", path, name(), body.size(), body);
    if (connection_ && may_repeat) {
      try {
        return round_trip(text, deadline);
      } catch (const RegistryError&) {
        // The server may have closed the connection while it was idle.
        if (Clock::now() >= deadline) throw;
      }
    }
    return round_trip(text, deadline);
  }

  std::string name() const {
    return fmt::format("{}:{}", host_.find(':') == std::string::npos ? host_ : "[" + host_ + "]", port_);
  }
  const std::string& own_address() const { return own_address_; }  // empty for loopback

 private:
  HttpReply round_trip(const std::string& request, Clock::time_point deadline) {
    // It is kept only after a whole reply.
    std::unique_ptr<ByteStream> connection = std::move(connection_);
    if (!connection)
      connection = tls_ ? connect_tls(host_, port_, *tls_, deadline) : connect_tcp(host_, port_, deadline);
    own_address_ = idist::is_loopback(connection->own_address()) ? "" : connection->own_address();
    connection->send(request, deadline);

    ReplyReader reader{*connection, deadline};
    boost::beast::flat_buffer buffer(reply_limit);
    http::response_parser<http::string_body> parser;
    parser.body_limit(reply_limit);
    boost::system::error_code error;
    http::read(reader, buffer, parser, error);
    const std::string hint = tls_ ? "" : "; if it serves TLS, give --rdzv-conf protocol=https";
    if (error == http::error::end_of_stream || error == http::error::partial_message) {
      throw RegistryError("it closed the connection" + hint);
    }
    if (error) throw RegistryError("it does not answer in HTTP, so it is not etcd's client port" + hint, true);
    if (parser.keep_alive()) connection_ = std::move(connection);
    return {parser.get().result_int(), std::move(parser.get().body())};
  }

  std::string host_;
  int port_;
  std::optional<TlsFiles> tls_;
  std::unique_ptr<ByteStream> connection_;
  std::string own_address_;
};

std::string recode(decltype(&mbedtls_base64_encode) convert, const std::string& text) {
  std::string result(text.size() * 4 / 3 + 8, '\0');
  std::size_t size = 0;
  if (convert(reinterpret_cast<unsigned char*>(result.data()), result.size(), &size,
              reinterpret_cast<const unsigned char*>(text.data()), text.size()) != 0) {
    throw RegistryError("it sent a value that is not base64");
  }
  result.resize(size);
  return result;
}

// The gateway writes 64-bit numbers as text, and leaves out what is zero or empty.
std::int64_t number_in(const Json& object, const char* name) { return std::stoll(object.value(name, "0")); }

RegistryEntry entry_in(const Json& range) {
  if (!range.contains("kvs")) return {};
  const Json& pair = range.at("kvs").at(0);
  return {number_in(pair, "mod_revision"), recode(mbedtls_base64_decode, pair.value("value", ""))};
}

RegistryError refusal(const Json& error) {
  const std::string text = error.value("message", "").substr(0, quoted_limit);
  const int code = error.value("code", error.value("grpc_code", 0));
  if (code == permission_denied || code == unauthenticated || text.find("user name is empty") != std::string::npos) {
    return RegistryError(
        "it demands a login, which idistrun cannot give; use an etcd that admits clients by certificate alone", true);
  }
  if (text.find("space exceeded") != std::string::npos) {
    return RegistryError("its database is full; compact it, and run it with --auto-compaction-retention");
  }
  return RegistryError(text, code == invalid_argument);
}

class Etcd {
 public:
  Etcd(const EtcdConfig& config, RegistryTiming timing)
      : key_(recode(mbedtls_base64_encode, config.key)), timing_(timing) {
    for (const auto& [host, port] : config.endpoints) members_.emplace_back(host, port, config.tls);
  }

  ExchangeResult exchange(const std::optional<RegistryEntry>& proposal, Clock::time_point deadline) {
    std::string errors;
    std::size_t hopeless = 0;
    may_have_written_ = false;
    // A write that was repeated could take its own first try for another node's.
    for (std::size_t left = members_.size(); left > 0 && !may_have_written_; --left) {
      deadline_ = left > 1 ? deadline - (deadline - Clock::now()) / 2 : deadline;
      try {
        return ask_member(proposal);
      } catch (const RegistryError& failure) {
        errors += fmt::format("{}etcd at {}: {}", errors.empty() ? "" : "; ", member().name(), failure.what());
        hopeless += failure.is_hopeless ? 1 : 0;
      }
      current_ = (current_ + 1) % members_.size();
      if (Clock::now() >= deadline) break;
    }
    throw RegistryError(errors, hopeless == members_.size());
  }

 private:
  HttpClient& member() { return members_[current_]; }

  ExchangeResult ask_member(const std::optional<RegistryEntry>& proposal) {
    try {
      ExchangeResult result =
          proposal ? replace(*proposal) : ExchangeResult{entry_in(call("kv/range", {{"key", key_}}))};
      result.own_address = member().own_address();
      return result;
    } catch (const Json::exception&) {
      throw RegistryError("its answer is not one of etcd's v3 API", true);
    } catch (const std::logic_error&) {
      throw RegistryError("its answer holds a bad number", true);
    }
  }

  ExchangeResult replace(const RegistryEntry& proposal) {
    renew_lease();
    const Json same{{"key", key_}, {"target", "MOD"}, {"mod_revision", std::to_string(proposal.version)}};
    const Json put{{"key", key_}, {"value", recode(mbedtls_base64_encode, proposal.text)}, {"lease", lease_}};
    may_have_written_ = true;
    const Json answer = call("kv/txn", {{"compare", Json::array({same})},
                                        {"success", Json::array({Json{{"request_put", put}}})},
                                        {"failure", Json::array({Json{{"request_range", {{"key", key_}}}}})}});
    if (!answer.value("succeeded", false)) return {entry_in(answer.at("responses").at(0).at("response_range"))};
    return {.entry = {number_in(answer.at("header"), "revision"), proposal.text}, .replaced = true};
  }

  void renew_lease() {
    if (!lease_.empty() && number_in(call("lease/keepalive", {{"ID", lease_}}), "TTL") > 0) return;
    // One second more, since the lease starts before the write.
    const auto seconds = std::chrono::ceil<std::chrono::seconds>(timing_.lifetime).count() + 1;
    lease_ = call("lease/grant", {{"TTL", std::to_string(seconds)}}).at("ID").get<std::string>();
  }

  Json call(const std::string& method, const Json& arguments) {
    const HttpReply reply = member().request("/v3/" + method, arguments.dump(), !may_have_written_, deadline_);
    Json answer = Json::parse(reply.body, nullptr, false);
    // A streaming method wraps each of its answers.
    for (const char* wrapper : {"result", "error"}) {
      if (answer.contains(wrapper) && answer[wrapper].is_object()) answer = Json(std::move(answer[wrapper]));
    }
    if (reply.status == 200 && answer.contains("header")) return answer;
    if (reply.status != 404 && answer.contains("message")) throw refusal(answer);
    if (reply.status == 404 && answer.contains("message") && may_have_written_) throw refusal(answer);
    throw explain_unexpected(reply);
  }

  RegistryError explain_unexpected(const HttpReply& reply) {
    if (reply.status >= 500 && reply.status != 501)
      return RegistryError(fmt::format("it answers HTTP {}", reply.status));
    if (reply.body.find("CommonName") != std::string::npos) return refusal({{"code", unauthenticated}});
    if (reply.body.find("HTTPS server") != std::string::npos) {
      return RegistryError("it serves TLS; give --rdzv-conf protocol=https", true);
    }
    if (Json::parse(member().request("/version", "", true, deadline_).body, nullptr, false).contains("etcdserver")) {
      return RegistryError(
          "it serves no v3 gateway here; give the client port of etcd 3.4 or later, run with --enable-grpc-gateway",
          true);
    }
    return RegistryError(fmt::format("this is not etcd (it answers HTTP {}); check --rdzv-endpoint", reply.status),
                         true);
  }

  std::vector<HttpClient> members_;
  std::size_t current_ = 0;
  std::string key_;
  RegistryTiming timing_;
  std::string lease_;
  Clock::time_point deadline_;
  bool may_have_written_ = false;
};

}  // namespace

std::unique_ptr<Registry> open_etcd(const boost::asio::any_io_executor& executor, const EtcdConfig& config,
                                    RegistryTiming timing) {
  const auto exchange = std::bind_front(&Etcd::exchange, std::make_shared<Etcd>(config, timing));
  return std::make_unique<Registry>(executor, exchange, "etcd", timing.timeout);
}

}  // namespace idistrun::registry
