// Reads the tables of an ELF file that may be damaged, or no ELF file at all.
#pragma once

#include <elf.h>

#include <cstring>
#include <fstream>
#include <optional>
#include <vector>

namespace idistrun::process {

inline constexpr std::size_t elf_table_limit = std::size_t{256} << 20;

// Empty if the file is too short.
template <class Entry>
std::vector<Entry> read_table(std::ifstream& file, std::uint64_t position, std::uint64_t count) {
  if (count > elf_table_limit / sizeof(Entry)) return {};
  std::vector<Entry> table(count);
  file.clear();
  file.seekg(static_cast<std::streamoff>(position));
  file.read(reinterpret_cast<char*>(table.data()), static_cast<std::streamsize>(count * sizeof(Entry)));
  if (!file) table.clear();
  return table;
}

// Only of a 64-bit file.
inline std::optional<Elf64_Ehdr> read_elf_header(std::ifstream& file) {
  const auto header = read_table<Elf64_Ehdr>(file, 0, 1);
  const bool is_known = !header.empty() && std::memcmp(header[0].e_ident, ELFMAG, SELFMAG) == 0 &&
                        header[0].e_ident[EI_CLASS] == ELFCLASS64;
  return is_known ? std::optional(header[0]) : std::nullopt;
}

}  // namespace idistrun::process
