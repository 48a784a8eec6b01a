// Names the code at an address of another process, from the symbol tables of the ELF files that it has mapped.
// This reads files that may be on a stalled server, so it is not for the event loop's thread.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace idistrun::inspect {

struct Symbol {
  std::string function;  // demangled; empty if the file is stripped
  std::string file;
  std::uint64_t offset = 0;  // as addr2line takes it
};

class Symbols {
 public:
  // `addresses` is a stack: all but the first are return addresses.
  std::vector<Symbol> name(pid_t pid, const std::vector<std::uint64_t>& addresses);

 private:
  std::map<std::pair<std::string, std::uint64_t>, Symbol> known_;  // by file and position in it
};

}  // namespace idistrun::inspect
