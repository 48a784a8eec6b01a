#include <boost/asio/io_context.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <future>

#include "rendezvous/registry/registry.hpp"
#include "tests/unit/plan_job.hpp"

using Catch::Matchers::ContainsSubstring;
using Endpoints = std::vector<std::pair<std::string, int>>;

TEST_CASE("a hung file system delays neither the answer nor the end") {
  using namespace idistrun::registry;
  std::promise<void> mount;
  const auto hang = [back = mount.get_future().share()](const std::optional<RegistryEntry>& proposal,
                                                        Clock::time_point) {
    back.wait();
    return ExchangeResult{*proposal};
  };
  boost::asio::io_context loop;
  auto registry = std::make_unique<Registry>(loop.get_executor(), hang, "the mount", std::chrono::milliseconds(50));
  const auto ask = [&](const std::string& text) {
    ExchangeResult outcome;
    registry->exchange(RegistryEntry{1, text}, [&](const ExchangeResult& result) { outcome = result; });
    loop.restart();
    loop.run();
    return outcome;
  };
  CHECK(ask("first").error == "the mount gave no answer in 0.05 s");
  CHECK(ask("second").error == "the mount gave no answer in 0.05 s");
  SECTION("an answer that comes late is not taken for the next") {
    mount.set_value();
    ExchangeResult outcome = ask("third");
    while (!outcome.error.empty()) outcome = ask("third");
    CHECK(outcome.entry.text == "third");
  }
  registry.reset();
}

TEST_CASE("options name a registry") {
  const auto etcd =
      planned("--nnodes 2 --rdzv-backend etcd --rdzv-endpoint a,[fd00::1]:7 --rdzv-conf etcd_prefix=/p/ true",
              {{"MASTER_ADDR", "m"}, {"MASTER_PORT", "5"}});
  CHECK(etcd.rendezvous.registry->endpoints == Endpoints{{"a", 2379}, {"fd00::1", 7}});
  CHECK(etcd.rendezvous.registry->prefix == "/p");
  CHECK(etcd.rendezvous.host == "127.0.0.1");
  CHECK(etcd.rendezvous.port == 29400);
  CHECK(etcd.notices.empty());
  CHECK_THAT(idistrun::plan::describe_job(etcd), ContainsSubstring("through etcd at http://a:2379,http://[fd00::1]:7"));

  const auto file = planned("--nnodes 2 --rdzv-endpoint file:///a,b --master-port 7 true").rendezvous;
  CHECK(file.registry->path == "/a,b");
  CHECK(file.port == 7);
  CHECK_FALSE(planned("--rdzv-backend file --rdzv-endpoint /a true").rendezvous.registry);

  for (const auto& [options, error] : std::vector<std::pair<std::string, std::string>>{
           {"--rdzv-backend file --rdzv-endpoint n1:29400", "expected the path of a file"},
           {"--rdzv-conf store_type=redis", "expected tcp or file"},
           {"--rdzv-backend etcd --rdzv-endpoint file:///a", "a shared file is named too"},
           {"--rdzv-backend etcd --rdzv-conf protocol=ftp", "expected http or https"},
           {"--rdzv-backend etcd --rdzv-conf ca_cert=a", "add protocol=https"},
           {"--rdzv-backend etcd --rdzv-endpoint http://a,https://b", "mixes http and https"},
           {"--rdzv-endpoint a,,b", "expected one host name"}}) {
    CHECK_THROWS_WITH(planned("--nnodes 2 " + options + " true"), ContainsSubstring(error));
  }
}

TEST_CASE("a colon makes a job elastic, and the endpoint may be a list") {
  CHECK(planned("--nnodes 2:2 true").rendezvous.is_elastic);
  CHECK_FALSE(planned("--nnodes 2 true").rendezvous.is_elastic);
  CHECK_FALSE(planned("--nnodes 1:1 true").rendezvous.is_elastic);
  const auto nodes = planned("--nnodes 3 --rdzv-backend c10d --rdzv-endpoint a:7,b,c:9 true").rendezvous;
  CHECK(nodes.port == 7);
  CHECK(nodes.more_endpoints == Endpoints{{"b", 29400}, {"c", 9}});
}
