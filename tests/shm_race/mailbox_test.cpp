// Messages over real sockets and rings, with a thread for each member.
#include "runtime/backends/cpu/mesh/mailbox.hpp"

#include <sys/ioctl.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <latch>

#include "tests/shm_race/meshes.hpp"

namespace {

using namespace idist::detail;
using namespace idist::detail::shm;
using namespace std::chrono_literals;

constexpr WaitPolicy unhurried{1min};

class Post {
 public:
  explicit Post(std::shared_ptr<Mesh> mesh) : mailbox(Mailbox::open(std::move(mesh), false)) {}
  ~Post() { mailbox->close(std::make_exception_ptr(std::runtime_error("closed"))); }

  static Message letter(int peer, int tag, std::string& text) { return {{peer, tag, 0, text.size()}, text.data()}; }
  static Message room(int peer, int tag, std::string& text) {
    return {.envelope = {peer, tag},
            .place = [&text](const Envelope& sent) { return text.assign(sent.bytes, '?').data(); }};
  }
  void send(int peer, int tag, std::string text) const {
    Message message = letter(peer, tag, text);
    mailbox->transfer(message, unhurried);
  }
  std::string receive(int peer, int tag, const WaitPolicy& wait_policy = unhurried) const {
    std::string text;
    Message message = room(peer, tag, text);
    mailbox->transfer(message, wait_policy);
    return text;
  }

  std::shared_ptr<Mailbox> mailbox;
};

// Around the size of a ring's slot, of an eager message and of the credit.
std::string text_of(int sender, int number) {
  constexpr std::array<std::size_t, 7> sizes{
      0, 5, 8160, 70'000, Mailbox::max_eager_bytes, Mailbox::max_eager_bytes + 1, 900'000};
  std::string text(sizes[(number * 5 + sender) % sizes.size()], '\0');
  for (std::size_t index = 0; index < text.size(); index += 97)
    text[index] = static_cast<char>(index + number + sender);
  return text;
}

TEST_CASE("messages of any size keep their order within a tag, and move while their sender does something else") {
  constexpr int size = 3, count = 28;
  const Meshes group({0, 0, 2});
  std::latch all_sent(std::ptrdiff_t{size} * (size - 1) * count);
  const auto wrong = Meshes::play(size, [&](int own) {
    const Post post(group.members[own]);
    std::deque<std::string> texts;
    std::deque<Message> sends;
    for (int number = 0; number < count * (size - 1); ++number) {
      const int peer = (own + 1 + number / count) % size;
      sends.push_back(Post::letter(peer, number % 2, texts.emplace_back(text_of(own, number % count))));
      sends.back().then = [&] { all_sent.count_down(); };
      post.mailbox->post(sends.back());
    }
    int wrong_texts = 0;
    for (int sender = 0; sender < size; ++sender) {
      for (const int tag : {1, 0}) {
        for (int number = tag; sender != own && number < count; number += 2) {
          wrong_texts += post.receive(sender, tag) == text_of(sender, number) ? 0 : 1;
        }
      }
    }
    all_sent.wait();
    // This also takes the mailbox's lock, which TSan sees. It does not see into a latch that has slept.
    wrong_texts += post.mailbox->under_way().empty() ? 0 : 1;
    return wrong_texts + std::ranges::count_if(sends, [](const Message& sent) { return sent.error != nullptr; });
  });
  CHECK(std::ranges::count(wrong, 0) == size);
}

TEST_CASE("a sender cannot make a receiver keep more than its credit") {
  const Meshes group({0, GENERATE(0, 1)});
  const Post sender(group.members[0]), receiver(group.members[1]);
  std::string text(100 << 10, 'x'), last = "last";
  std::deque<Message> sends(20, Post::letter(1, 0, text));
  sends.push_back(Post::letter(1, 1, last));
  for (Message& message : sends) {
    message.then = [] {};
    sender.mailbox->post(message);
  }
  CHECK(receiver.receive(0, 1) == last);
  sender.mailbox->wait(sends.back(), unhurried);
  CHECK(sender.mailbox->under_way().size() == 20 - Mailbox::credit_bytes / text.size());
  for (int number = 0; number < 20; ++number) CHECK(receiver.receive(0, 0) == text);
  for (Message& message : sends) sender.mailbox->wait(message, unhurried);
}

TEST_CASE("what a member sent before it left arrives, and a receive from anyone fails only when all have left") {
  Meshes group({0, 0, 2});
  const Post post(group.members[0]);
  for (const int sender : {1, 2}) {
    Post(std::move(group.members[sender])).send(0, 0, "from " + std::to_string(sender));
    CHECK(post.receive(Envelope::anyone, 0) == "from " + std::to_string(sender));
    CHECK_THROWS_WITH(post.receive(sender, 0), "shm lost rank " + std::to_string(sender) + ", which ended or left");
  }
  CHECK_THROWS_WITH(post.receive(Envelope::anyone, 0), Catch::Matchers::StartsWith("shm lost rank"));
}

TEST_CASE("messages leave their sender's kernel although no receive asks for them") {
  const Meshes group({0, 1});
  const Post sender(group.members[0]), receiver(group.members[1]);
  for (int number = 0; number < 4; ++number) sender.send(1, 0, std::string(120 << 10, 'x'));
  const int socket = group.members[0]->link(1, Lane::Messages)->prepare_to_sleep(Link::Out)->fd;
  const auto deadline = std::chrono::steady_clock::now() + 1min;
  int unacknowledged = 1;
  while (unacknowledged > 0 && std::chrono::steady_clock::now() < deadline) {
    ::ioctl(socket, TIOCOUTQ, &unacknowledged);
    std::this_thread::yield();
  }
  CHECK(unacknowledged == 0);
}

TEST_CASE("a message's callback may wait for another message") {
  const Meshes group({0, GENERATE(0, 1)});
  const Post sender(group.members[0]), receiver(group.members[1]);
  struct Waiting final : WaitObserver {
    void on_posted() override {}
    void on_long_wait() override { has_begun.set_value(); }
    std::promise<void> has_begun;
  } waiting;
  std::promise<std::string> second;
  std::string text;
  Message first = Post::room(0, 0, text);
  first.then = [&] { second.set_value(receiver.receive(0, 1, {1min, &waiting})); };
  receiver.mailbox->post(first);
  sender.send(1, 0, "first");
  waiting.has_begun.get_future().wait();
  sender.send(1, 1, "second");
  CHECK(second.get_future().get() == "second");
}

TEST_CASE("a message that does not come names its sender") {
  const Meshes group({0, 1});
  CHECK_THROWS_WITH(Post(group.members[0]).receive(1, 0, {5ms}), "shm timed out after 5 ms of waiting for rank 1");
}

}  // namespace
