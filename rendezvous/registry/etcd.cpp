#include "rendezvous/registry/etcd.hpp"

#include <fmt/format.h>
#include <mbedtls/base64.h>

#include <nlohmann/json.hpp>

#include "rendezvous/registry/http_client.hpp"

namespace idistrun::registry {
namespace {

using Json = nlohmann::json;

// gRPC's status codes.
constexpr int invalid_argument = 3;
constexpr int permission_denied = 7;
constexpr int unauthenticated = 16;
constexpr std::size_t quoted_limit = 200;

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
  const auto exchange = [etcd = std::make_shared<Etcd>(config, timing)](const std::optional<RegistryEntry>& proposal,
                                                                        Clock::time_point deadline) {
    return etcd->exchange(proposal, deadline);
  };
  return run_on_thread(executor, exchange, "etcd", timing.timeout);
}

}  // namespace idistrun::registry
