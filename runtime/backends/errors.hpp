// How backends fail. Ours throw these types. Gloo and NCCL have no type for a timeout, so theirs are told by the text.
#pragma once

#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/backends/call.hpp"
#include "runtime/backends/waiting.hpp"

namespace idist::detail {

// The members made different calls. It is thrown on all of them at the same call, so they are still in step.
class Disagreement : public std::runtime_error {
 public:
  Disagreement(std::vector<Call> by_member, std::string lines)
      : std::runtime_error("the members of a group disagree on a call:" + lines),
        calls(std::move(by_member)),
        details(std::move(lines)) {}

  std::vector<Call> calls;
  // The lines that say who called what.
  std::string details;
  // Whether this is a repeat, thrown at a later call.
  bool is_earlier = false;
};

bool is_timeout(const std::exception& error);

// For an error of LibTorch, Gloo or NCCL. Many are neither: whether this rank's GPU, memory or arguments caused it, and
// whether it only says that another rank is gone or late.
bool is_own_fault(const std::exception& error);
bool is_about_peer(const std::exception& error);

// What the library throws for an error that a backend threw in a call. It blames the other ranks unless it knows
// better.
std::exception_ptr library_error(const std::string& context, const std::exception& cause);

// The text in one line, without LibTorch's stack trace or Gloo's source position and advice.
std::string summary_of(const std::exception& error);

}  // namespace idist::detail
