#include <catch2/catch_test_macros.hpp>

#include "rendezvous/net/address.hpp"
#include "rendezvous/net/framing.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "rendezvous/services/tcpstore/key_store.hpp"

using namespace idistrun;
using net::Framing;
using services::StoreOp;

namespace {

struct Pair {
  Pair() {
    member.feed(coordinator.greeting());
    coordinator.feed(member.greeting());
    REQUIRE((member.greeted() && coordinator.greeted()));
  }
  Framing member{Framing::Side::member, net::Secret::of("sesame")};
  Framing coordinator{Framing::Side::coordinator, net::Secret::of("sesame")};
};

std::vector<services::ClientId> woken_by(services::KeyStore& keys, services::ClientId client,
                                         services::StoreRequest request) {
  std::vector<services::StoreReply> replies;
  keys.apply(client, std::move(request), replies);
  std::vector<services::ClientId> clients;
  for (const services::StoreReply& reply : replies) {
    if (reply.bytes == std::string(1, '\0')) clients.push_back(reply.client);
  }
  return clients;
}

}  // namespace

TEST_CASE("frames arrive whole, however they are cut") {
  Pair pair;
  std::string bytes = pair.member.seal("one");
  bytes += pair.member.seal("two");
  std::vector<std::string> frames;
  for (const char& byte : bytes) {
    pair.coordinator.feed({&byte, 1});
    if (auto frame = pair.coordinator.next()) frames.push_back(*frame);
  }
  CHECK(frames == std::vector<std::string>{"one", "two"});
}

TEST_CASE("with a secret, a frame is good once, unaltered, in its direction and its connection") {
  Pair pair;
  std::string frame = pair.member.seal("stop");
  Framing* receiver = &pair.coordinator;
  Pair other;
  SECTION("replayed") {
    receiver->feed(frame);
    REQUIRE(receiver->next() == "stop");
  }
  SECTION("altered") { frame[5] = 'l'; }
  SECTION("reflected") { receiver = &pair.member; }
  SECTION("from another connection") { receiver = &other.coordinator; }
  receiver->feed(frame);
  CHECK_THROWS_AS(receiver->next(), net::ProtocolError);
}

TEST_CASE("a stranger's first frame must be small, and is refused by its length alone") {
  Pair pair;
  pair.coordinator.feed(pair.member.seal(std::string(net::stranger_frame_limit + 1, 'x')).substr(0, 4));
  CHECK_THROWS_AS(pair.coordinator.next(), net::ProtocolError);
}

TEST_CASE("messages with impossible values are refused") {
  const auto through_codec = [](const membership::Hello& hello) {
    return membership::decode(membership::encode(hello));
  };
  CHECK(std::get<membership::Hello>(through_codec({.host = "n\xff"})).host == "n\ufffd");
  CHECK_THROWS_AS(through_codec({.workers = 0}), net::ProtocolError);
  CHECK_THROWS_AS(through_codec({.bounds = {.max_nodes = 2}, .node_rank = 2}), net::ProtocolError);
  CHECK_THROWS_AS(membership::decode(R"({"type":"Notify","signal":4294967311})"), net::ProtocolError);
}

TEST_CASE("a suspect that would pass for a success is refused") {
  const membership::Done done{.evidence = {.suspects = {{.cause = membership::Cause::own_error}}}};
  CHECK_THROWS_AS(membership::decode(encode(done)), net::ProtocolError);
}

TEST_CASE("a worker's nonsense passes through a survey unchanged") {
  using namespace membership;
  const RankState state{
      .said = {.wait = {.number = -5, .peers = {-1}}, .groups = {{.first_rank = -7, .arrivals = {1}}}}};
  const Note note = std::get<Note>(decode(encode(Note{.body = SurveyResponse{.ranks = {state}}})));
  CHECK(std::get<SurveyResponse>(note.body).ranks.at(0).said.wait == state.said.wait);
}

TEST_CASE("a registry's entry keeps its stored keys, and a reason that it has in words only") {
  using namespace membership;
  const std::string contact = R"({"address":"a","host":"n1","id":"i","port":7})";
  const std::string before = R"({"council":[)" + contact + R"(],"epoch":3,"former":[)" + contact + R"(],"holder":)" +
                             contact + R"(,"index":2,"job":"j","protocol":2,"standing":{)";
  const std::string after =
      R"("generation":4,"has_succeeded":true,"is_over":true,"max_restarts":9,"node_count":2,"other_nodes":1,)"
      R"("reason":"n2 has left","regroupings":3,"restarts":1,"serves_store":false,"witnesses":[{"contact":)" +
      contact + R"(,"has_finished":true,"node_rank":1}]},"type":"charter"})";
  ClusterState state = decode_entry(before + after);
  CHECK(state.job_state.reason == Reason{.kind = Reason::Kind::other, .text = "n2 has left"});
  state.job_state.reason = {Reason::Kind::node_left, "n2"};
  const std::string entry = encode_entry(state);
  CHECK((entry.starts_with(before) && entry.ends_with(after)));
  CHECK(decode_entry(entry).job_state == state.job_state);
}

TEST_CASE("networks match by their prefix and family") {
  CHECK(net::is_within("10.1.127.3", "10.1.0.0/17"));
  CHECK_FALSE(net::is_within("10.1.128.3", "10.1.0.0/17"));
  CHECK(net::is_within("fd00::5", "fd00::/8"));
  CHECK_FALSE(net::is_within("10.0.0.1", "::/0"));
}

TEST_CASE("the store wakes whom it should, and nobody else") {
  using Clients = std::vector<services::ClientId>;
  services::KeyStore keys;
  for (const services::ClientId client : {3, 1, 2}) CHECK(woken_by(keys, client, {StoreOp::wait, {"k"}}).empty());
  SECTION("a compare_set that stores nothing") {
    CHECK(woken_by(keys, 9, {StoreOp::compare_set, {"k"}, {"old", "new"}}).empty());
  }
  SECTION("a push wakes the longest waiter, once") {
    CHECK(woken_by(keys, 9, {StoreOp::queue_push, {"k"}, {"a"}}) == Clients{3});
    CHECK(woken_by(keys, 9, {StoreOp::queue_push, {"k"}, {"b"}}) == Clients{1});
  }
  SECTION("a cancelled or closed wait stays silent") {
    woken_by(keys, 1, {StoreOp::cancel_wait});
    keys.forget(3);
    CHECK(woken_by(keys, 9, {StoreOp::set, {"k"}, {"v"}}) == Clients{2});
  }
}

TEST_CASE("the store has a capacity, and deleting gives it back") {
  services::KeyStore keys(10000);
  const std::string value(6000, 'v');
  woken_by(keys, 0, {StoreOp::set, {"a"}, {value}});
  woken_by(keys, 0, {StoreOp::set, {"a"}, {value}});
  CHECK_THROWS_AS(woken_by(keys, 0, {StoreOp::queue_push, {"b"}, {value}}), services::BadRequest);
  woken_by(keys, 0, {StoreOp::delete_key, {"a"}});
  CHECK_NOTHROW(woken_by(keys, 0, {StoreOp::queue_push, {"b"}, {value}}));
}
