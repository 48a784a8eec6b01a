// Talks to the hook in a Python worker. Each line that comes back is known by its start:
//   a digit              an answer of hook/inspector.py
//   !                    why that cannot see all
//   E{                   the uncaught exception
//   J or F, alone        Python joins its threads, or has come to its exit handlers
//   Fatal Python error   faulthandler's dump at a crash, up to the end
//   any other            faulthandler's dump after our signal
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <sstream>
#include <utility>

#include "launcher/diagnosis/stacks.hpp"
#include "launcher/inspect/child_stack.hpp"
#include "launcher/inspect/probe.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "runtime/base/progress_page.hpp"

namespace idistrun::inspect {
namespace {

class PythonProbe final : public Probe, public std::enable_shared_from_this<PythonProbe> {
 public:
  PythonProbe(const process::Vitals& vitals, LocalSocket socket, PythonHandlers handlers)
      : Probe(vitals), socket_(std::move(socket)), handlers_(std::move(handlers)) {}

  void listen() {
    socket_.async_wait(LocalSocket::wait_read, [weak = weak_from_this()](boost::system::error_code /*error*/) {
      const auto self = weak.lock();
      if (!self) return;
      self->catch_up();
      self->socket_.is_open() ? self->listen() : self->handlers_.hung_up();
    });
  }

  // The hook waits for this, and does not count it as a question.
  void welcome() { ::send(socket_.native_handle(), "p", 1, MSG_NOSIGNAL | MSG_DONTWAIT); }

  void catch_up() override {
    constexpr int reads_limit = 32;
    for (int reads = 0; reads < reads_limit && socket_.is_open() && read(); ++reads) continue;
  }

  bool ends_at_exec() const override { return true; }
  bool has_pulse() const override { return has_inspector_; }

  void pulse() override {
    if (has_inspector_ && answered_ == asked_) send('p');
  }

  void ask(bool for_stack) override {
    wants_stack_ = for_stack;
    signalled_at_.reset();
    dumped_.clear();
    loader_.reset();
    if (has_inspector_) send('d');
    detail_ = asked_;
  }

  bool is_ready() override {
    const Time now = Time::clock::now();
    if (!can_run()) return true;
    if (has_inspector_ && answered_ >= detail_) {
      if (wants_stack_ && !loader_) loader_.emplace(pid(), answer().said.loader);
      return !loader_ || loader_->is_ready();
    }
    if (has_inspector_ && now < owed_since_ + answer_timeout) return false;
    if (!wants_stack_) return true;
    if (!signalled_at_) {
      if (!process::would_catch(pid(), idist::progress::stack_signal()) || process::would_wake(pid())) return true;
      process::signal_main_thread(pid(), idist::progress::stack_signal());
      signalled_at_ = now;
    }
    // Nothing marks the end of a dump.
    return now > *signalled_at_ + dump_timeout || (!dumped_.empty() && now > dumped_at_ + dump_gap);
  }

  Answer answer() const override {
    Answer answer{.is_current = answered_ >= detail_};
    try {
      if (has_inspector_) answer.said = membership::decode_self_report(self_report_);
    } catch (const membership::ProtocolError&) {
      answer = {};
    }
    answer.has_current_stack = (has_inspector_ && answer.is_current) || !dumped_.empty();
    if (!dumped_.empty()) answer.said.stack = dumped_;
    if (loader_) answer.said.loader.stack = loader_->frames();
    return answer;
  }

 private:
  static constexpr std::chrono::milliseconds answer_timeout{2000}, dump_timeout{1000}, dump_gap{60};
  static constexpr std::size_t line_limit = std::size_t{1} << 20;

  void send(char question) {
    if (::send(socket_.native_handle(), &question, 1, MSG_NOSIGNAL | MSG_DONTWAIT) != 1) return;
    if (asked_++ == answered_) owed_since_ = Time::clock::now();
  }

  // Returns whether there may be more.
  bool read() {
    std::array<char, 65536> buffer;
    const ssize_t size = recv(socket_.native_handle(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (size == 0 || (size < 0 && errno != EAGAIN) || received_.size() > line_limit) {
      hang_up();
      socket_.close();
    }
    if (size <= 0) return false;
    received_.append(buffer.data(), size);
    std::string_view rest = received_;
    for (std::size_t end = 0; (end = rest.find('\n')) != std::string::npos; rest.remove_prefix(end + 1)) {
      hear(rest.substr(0, end));
    }
    received_.erase(0, received_.size() - rest.size());
    return true;
  }

  void hear(std::string_view line) {
    if (!crash().empty() || line.starts_with("Fatal Python error")) return note_crash(line);
    if (line.starts_with('!')) return handlers_.cannot_look(line.substr(1));
    if (line.starts_with("E{")) return note_exception(diagnosis::parse_exception(line.substr(1)));
    if (line == "J" || line == "F") return handlers_.exiting(line == "J");
    const auto brace = line.find('{');
    if (brace == std::string_view::npos || !std::isdigit(static_cast<unsigned char>(line[0]))) {
      if (dumped_.size() < idist::progress::frame_limit) diagnosis::read_python_frame(line, dumped_);
      dumped_at_ = Time::clock::now();
      return;
    }
    std::uint64_t calls = 0;
    bool waits = false;
    std::istringstream(std::string(line.substr(0, brace))) >> answered_ >> calls >> waits;
    owed_since_ = Time::clock::now();
    self_report_ = line.substr(brace);
    observe(calls, 0, waits);
    if (!std::exchange(has_inspector_, true)) handlers_.woke();
  }

  LocalSocket socket_;
  PythonHandlers handlers_;
  std::string received_;

  bool has_inspector_ = false;
  // Counts of questions.
  std::uint64_t asked_ = 0, answered_ = 0, detail_ = 0;
  Time owed_since_;
  std::string self_report_;  // read only when it is needed

  bool wants_stack_ = false;
  std::optional<Time> signalled_at_;
  std::vector<diagnosis::StackFrame> dumped_;
  Time dumped_at_;
  std::optional<ChildStack> loader_;
};

}  // namespace

std::shared_ptr<Probe> make_python_probe(const process::Vitals& vitals, LocalSocket socket, PythonHandlers handlers) {
  auto probe = std::make_shared<PythonProbe>(vitals, std::move(socket), std::move(handlers));
  probe->welcome();
  probe->listen();
  return probe;
}

}  // namespace idistrun::inspect
