#include "runtime/supervision/agent_link.hpp"

#include <execinfo.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <ucontext.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "runtime/base/proc_files.hpp"
#include "runtime/base/unix_socket.hpp"
#include "runtime/base/variables.hpp"

namespace idist::detail {
namespace {

progress::Page* shared_page = nullptr;
bool is_forked_child = false;

// sleep(), pause() and poll() return early after any handler, SA_RESTART or not. So this steps back to the call, as
// the kernel does for the others. On other processors the agent sends no signal to a thread in such a call.
void resume_system_call([[maybe_unused]] const progress::StackRequest& request, [[maybe_unused]] ucontext_t& context) {
#ifdef __x86_64__
  constexpr int instruction_size = 2;
  greg_t* registers = context.uc_mcontext.gregs;
  if (request.system_call >= 0 && registers[REG_RAX] == -EINTR &&
      registers[REG_RSP] == static_cast<greg_t>(request.stack_pointer) &&
      registers[REG_RIP] == static_cast<greg_t>(request.program_counter)) {
    registers[REG_RAX] = request.system_call;
    registers[REG_RIP] -= instruction_size;
  }
#endif
}

void record_stack(int /*signal*/, siginfo_t* /*info*/, void* context) {
  constexpr int own_frames = 2;  // this one, and the kernel's
  const int earlier_error = errno;
  progress::StackRequest& request = shared_page->stack;
  const std::uint32_t asked = request.asked.load(std::memory_order_acquire);
  std::array<void*, progress::frame_limit + own_frames> frames{};
  const int depth = ::backtrace(frames.data(), frames.size());
  request.depth = 0;
  for (int i = own_frames; i < depth; ++i) {
    request.addresses[request.depth++] = reinterpret_cast<std::uintptr_t>(frames[i]);
  }
  resume_system_call(request, *static_cast<ucontext_t*>(context));
  request.answered.store(asked, std::memory_order_release);
  errno = earlier_error;
}

void serve_stacks() {
  struct sigaction action{};
  if (::sigaction(progress::stack_signal(), nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  // Its first call loads the unwinder, which a handler must not.
  std::array<void*, 1> frame{};
  ::backtrace(frame.data(), frame.size());
  action.sa_sigaction = record_stack;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  ::sigaction(progress::stack_signal(), &action, nullptr);
}

bool link_to_agent() {
  shared_page = static_cast<progress::Page*>(share_with_agent(progress::page_greeting, sizeof(progress::Page), false));
  if (!shared_page) return false;
  ::pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
  serve_stacks();
  return true;
}

const bool is_linked = link_to_agent();

}  // namespace

Descriptor call_agent() {
  if (!std::getenv(variables::generation)) return {};
  for (std::string pid = std::to_string(::getppid()); !pid.empty() && pid != "0"; pid = proc_files::parent_of(pid)) {
    Descriptor connection = unix_socket::connect(progress::agent_address(std::stoi(pid)));
    if (unix_socket::own_peer(connection.get()) == std::stoi(pid)) return connection;
  }
  return {};
}

void* share_with_agent(char greeting, std::size_t size, bool awaits_answer) {
  constexpr int answer_milliseconds = 2000;
  if (!std::getenv(variables::generation)) return nullptr;
  // To go past `ulimit -f` would kill the process.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) return nullptr;
  const Descriptor memory(::memfd_create("idist-progress", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (::ftruncate(memory.get(), static_cast<off_t>(size)) != 0 ||
      ::fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0)
    return nullptr;
  void* mapping = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (mapping == MAP_FAILED) return nullptr;
  if (const Descriptor agent = call_agent(); agent && unix_socket::send(agent.get(), {&greeting, 1}, {memory.get()})) {
    if (pollfd answer{.fd = agent.get(), .events = POLLIN}; awaits_answer) ::poll(&answer, 1, answer_milliseconds);
    return mapping;
  }
  ::munmap(mapping, size);
  return nullptr;
}

progress::Page* progress_page() { return is_linked && !is_forked_child ? shared_page : nullptr; }

void count_progress() {
  if (shared_page) shared_page->heartbeats.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace idist::detail
