// A message that its caller does not wait for at once, as a c10d::Work. It goes on if the caller drops it.
#pragma once

#include "runtime/backends/c10d_calls.hpp"
#include "runtime/backends/cpu/mesh/mailbox.hpp"
#include "runtime/backends/cpu/profiler_title.hpp"

namespace idist::detail::shm {

class MessageWork final : public FutureWork {
 public:
  // `timeout` holds for a wait that names none. `finish` runs on any thread, after a success and before any wait ends.
  static WorkPointer post(const std::shared_ptr<Mailbox>& mailbox, Message message, Tensors tensors,
                          std::chrono::milliseconds timeout, std::function<void()> finish = nullptr) {
    auto work = c10::make_intrusive<MessageWork>(mailbox, std::move(message), std::move(tensors), timeout);
    work->message_.then = [work, finish = std::move(finish)] {
      if (finish && !work->message_.error) finish();
      work->complete(work->message_.error, work->message_.envelope.peer);
    };
    mailbox->post(work->message_);
    return work;
  }

  MessageWork(std::shared_ptr<Mailbox> mailbox, Message message, Tensors tensors, std::chrono::milliseconds timeout)
      : FutureWork(message.place ? c10d::OpType::RECV : c10d::OpType::SEND, std::move(tensors),
                   profiler_title(message.place ? c10d::OpType::RECV : c10d::OpType::SEND)),
        mailbox_(std::move(mailbox)),
        message_(std::move(message)),
        timeout_(timeout) {}

  bool wait(std::chrono::milliseconds timeout) override {
    mailbox_->wait(message_, {timeout == kNoTimeout ? timeout_ : timeout});
    return Work::wait(kNoTimeout);
  }

 private:
  std::shared_ptr<Mailbox> mailbox_;
  Message message_;
  std::chrono::milliseconds timeout_;
};

}  // namespace idist::detail::shm
