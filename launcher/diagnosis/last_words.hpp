// Reads a worker's error out of its exception or its error file, or else out of the end of its output.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/diagnosis/jax_abort.hpp"
#include "launcher/diagnosis/testimony.hpp"
#include "rendezvous/protocol/messages.hpp"

namespace idistrun::diagnosis {

using membership::ErrorRecord;

inline constexpr std::size_t error_file_limit = std::size_t{1} << 20;
inline constexpr std::size_t record_text_limit = std::size_t{32} << 10;

struct LastWords {
  std::vector<std::string> lines;  // a few, for the report
  bool is_exception = false;
  bool is_uncaught = false;       // for certain
  bool is_communication = false;  // the error is what a rank sees when a peer has gone
  bool timed_out = false;         // or has not come
  bool has_own_origin = false;    // that came while it handled another exception, which may have been harmless
  std::string headline;           // an exception's first line
  std::optional<StrayRank> stray;
};

// A traceback may be of an exception that was handled long ago. It counts if PyTorch marked it as uncaught, if nothing
// follows it, or if the process ended as Python does after one.
LastWords read_output(std::string_view tail, bool ended_like_python);

LastWords read_exception(const UncaughtException& exception);

// Whether Open MPI has said that another rank is gone.
bool has_lost_mpi_peer(std::string_view tail);

// The Python stack of the thread that had a fatal signal, from what faulthandler wrote. None if `text` has no such
// part.
std::vector<std::string> read_crash(std::string_view text);

// The single ranks that an exception speaks of, in its first line or at the start of another.
std::vector<int> ranks_named_in(const LastWords& words);

std::optional<ErrorRecord> parse_record(std::string_view text);
LastWords read_record(const ErrorRecord& record);

// The culprit's error file in torchrun's format. Empty if it left none.
std::string error_file_of(const membership::Finish& result);

}  // namespace idistrun::diagnosis
