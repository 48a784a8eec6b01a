// Takes libFuzzer's place: gives a fuzz target each file of the folders that the command line names.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <string_view>

void try_input(std::string_view input);

int main(int argc, char** argv) {
  int count = 0;
  for (int folder = 1; folder < argc; ++folder) {
    for (const auto& entry : std::filesystem::directory_iterator(argv[folder])) {
      std::cerr << entry.path().string() << '\n';  // shows which one crashed
      std::ifstream file(entry.path(), std::ios::binary);
      try_input(std::string(std::istreambuf_iterator(file), {}));
      ++count;
    }
  }
  return count > 0 ? 0 : 1;
}
