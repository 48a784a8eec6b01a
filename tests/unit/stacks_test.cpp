#include "launcher/diagnosis/stacks.hpp"

#include <catch2/catch_test_macros.hpp>

namespace idistrun::diagnosis {
namespace {

// The stack of one frame in `file`, for which addr2line has printed `lines`.
std::vector<StackFrame> stack_from(const std::string& lines, const std::string& file = "/app/train") {
  std::vector<StackFrame> stack;
  add_native_frame({.function = "Data::load_batch", .file = file, .offset = 0x4f1a},
                   read_source_lines("0x0000000000004f1a\n" + lines)[0x4f1a], stack);
  return stack;
}

}  // namespace

TEST_CASE("the place is the user's line, and not that of a header which was inlined there") {
  const std::string host = "load_batch\n/src/train.cpp:88 (discriminator 2)\n";
  for (const std::string inlined :
       {"sleep_for<long int, std::ratio<1> >\n/opt/gcc/include/c++/14/bits/this_thread_sleep.h:80\n",
        "__gthread_mutex_lock\n/usr/include/x86_64-linux-gnu/c++/12/bits/gthr-default.h:749\n",
        "sum\n/opt/libtorch/include/ATen/core/TensorBody.h:3550\n", "at::Tensor::sum() const\nTensorBody.h:3550\n",
        "next\n/src/data.hpp:0\n"}) {
    CHECK(place_in(stack_from(inlined + host)) == "Data::load_batch (train.cpp:88)");
  }
  CHECK(place_in(stack_from("next\n/src/include/data.hpp:7\n" + host)) == "next (data.hpp:7)");
  CHECK(place_in(stack_from("operator()\n/src/train.cpp:86\n" + host)) == "operator() (train.cpp:86)");
}

TEST_CASE("a native frame with no line keeps its name and offset") {
  for (const char* lines :
       {"", "??\n??:0\n", "load_batch\ntrain.cpp:?\n", "load_batch\n:?\n", "load_batch\n", "x\ny\n"})
    CHECK(place_in(stack_from(lines)) == "Data::load_batch (train+0x4f1a)");
}

TEST_CASE("a library's frame is not the user's for having a line") {
  std::vector<StackFrame> stack = stack_from("wait\n/build/engine.cpp:5\n", "/opt/lib/libidist.so");
  stack.push_back(stack_from("load_batch\n/home/me/lib/python_free/train.cpp:88\n").front());
  CHECK(place_in(stack) == "Data::load_batch (train.cpp:88)");
}

}  // namespace idistrun::diagnosis
