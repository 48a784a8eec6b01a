#include "rendezvous/net/alarm.hpp"

#include <boost/asio/io_context.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

TEST_CASE("an alarm that is due, and is moved or stopped before its turn, does not ring for the old deadline") {
  using idistrun::net::Alarm;
  using namespace std::chrono_literals;
  const Alarm::Time now = Alarm::Time::clock::now();
  const std::optional<Alarm::Time> moved = GENERATE_COPY(std::optional<Alarm::Time>(), std::optional(now + 1h));
  boost::asio::io_context loop;
  int rings = 0;
  Alarm second(loop.get_executor(), [&] { ++rings; });
  Alarm first(loop.get_executor(), [&] { second.set(moved); });
  first.set(now - 2s);
  second.set(now - 1s);
  CHECK(loop.run_one() == 1);
  CHECK(loop.run_one() == 1);
  CHECK(rings == 0);

  second.set(now);
  loop.restart();
  loop.run();
  CHECK(rings == 1);
}
