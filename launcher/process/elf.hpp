// Reads the tables of an ELF file that may be damaged, or no ELF file at all.
#pragma once

#include <elf.h>

#include <cstdint>
#include <fstream>
#include <optional>
#include <string>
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
std::optional<Elf64_Ehdr> read_elf_header(std::ifstream& file);

// The libraries and dynamic symbols that a 64-bit ELF program names. None if it is no such thing, or cannot be read.
std::vector<std::string> imported_names(const std::string& path);

// Whether an ELF file has a table of source lines, or names a separate file that does.
bool has_debug_information(const std::string& path);

}  // namespace idistrun::process
