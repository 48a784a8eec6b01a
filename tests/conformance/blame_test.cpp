// Whose fault an error of LibTorch is. The texts follow those in its NCCL backends and its store.
#include <c10/util/Exception.h>

#include <catch2/catch_test_macros.hpp>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <idist/error.hpp>
#include <nlohmann/json.hpp>

#include "runtime/backends/errors.hpp"
#include "runtime/supervision/failure.hpp"

namespace {

template <class Type>
Type torch_error(const std::string& text) {
  return Type({"function", "file.cpp", 1}, text);
}

c10::DistBackendError from_watchdog(const std::string& text) {
  return torch_error<c10::DistBackendError>(
      "[PG ID 0 PG GUID 0 Rank 0] Process group watchdog thread terminated with exception: " + text +
      "\nException raised from checkTimeout at ProcessGroupNCCL.cpp:1 (most recent call first):\nframe #0");
}

bool is_recorded_as_communication(const auto& error) {
  std::string folder = std::filesystem::temp_directory_path() / "blame-XXXXXX";
  REQUIRE(::mkdtemp(folder.data()) != nullptr);
  ::setenv("TORCHELASTIC_ERROR_FILE", (folder + "/error.json").c_str(), 1);
  idist::detail::record_failure(std::make_exception_ptr(error));
  const auto record = nlohmann::json::parse(std::ifstream(folder + "/error.json"));
  std::filesystem::remove_all(folder);
  return record.at("idist").at("communication");
}

bool becomes_communication_error(const std::exception& error) try {
  std::rethrow_exception(idist::detail::library_error("all_reduce", error));
} catch (const idist::Error& thrown) {
  return dynamic_cast<const idist::CommunicationError*>(&thrown) != nullptr;
}

}  // namespace

TEST_CASE("a rank that only waited for NCCL or the store, or lost a peer, records no fault of its own") {
  for (const char* text :
       {"[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE) ran for 20001 ms",
        "NCCL error: remote process exited or there was a network error, NCCL version 2.28.9",
        "NCCL error: unhandled system error\nLast error:\nsocketStartConnect: Connect failed : Connection refused",
        "NCCL communicator was aborted on rank 0.", "NCCL operation timed out"}) {
    CAPTURE(text);
    CHECK(is_recorded_as_communication(from_watchdog(text)));
    CHECK(becomes_communication_error(from_watchdog(text)));
  }
  CHECK(is_recorded_as_communication(torch_error<c10::DistStoreError>("wait timeout after 100ms, keys: /0")));
  CHECK(is_recorded_as_communication(torch_error<c10::DistNetworkError>("Failed to recv, got 0 bytes.")));
}

TEST_CASE("a rank's own GPU, memory or arguments are its own fault, also within a collective") {
  for (const char* text :
       {"CUDA error: an illegal memory access was encountered", "CUDA error: the launch timed out and was terminated",
        "NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details)",
        "NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"}) {
    CAPTURE(text);
    CHECK_FALSE(is_recorded_as_communication(from_watchdog(text)));
    CHECK_FALSE(becomes_communication_error(from_watchdog(text)));
  }
  CHECK_FALSE(becomes_communication_error(torch_error<c10::OutOfMemoryError>("Tried to allocate 2 GiB")));
  CHECK_FALSE(is_recorded_as_communication(from_watchdog("NCCL error: internal error")));
  CHECK_FALSE(is_recorded_as_communication(torch_error<c10::DistNetworkError>("message: address already in use")));
  CHECK_FALSE(is_recorded_as_communication(std::runtime_error("the download timed out")));
}
