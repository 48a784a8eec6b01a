// The TPUs that torch-tpu knows, and how the chips of one host are wired.
#pragma once

#include <array>
#include <string_view>

namespace idistrun::job {

inline constexpr std::string_view tpu_pci_vendor = "0x1ae0";

struct TpuModel {
  std::string_view pci_id;
  std::string_view name;
  int devices_per_chip = 1;
  std::array<std::string_view, 4> topologies;  // of 1, 2, 4 and 8 devices; empty if so many form no slice
};

inline constexpr auto tpu_models = std::to_array<TpuModel>({
    {"0x005e", "v4", 1, {"1,1,1", "1,2,1", "2,2,1", "2,2,2"}},
    {"0x0062", "v5p", 1, {"1,1,1", "1,2,1", "2,2,1", "2,2,2"}},
    {"0x0063", "v5e", 1, {"1,1,1", "", "2,2,1", "2,4,1"}},
    {"0x006f", "v6e", 1, {"1,1,1", "", "2,2,1", "2,4,1"}},
    {"0x0076", "v7", 2, {"", "1,1,1,2", "1,2,1,2", "2,2,1,2"}},
    {"0x007c", "v8t", 1, {"1,1,1", "1,2,1", "2,2,1", ""}},
    {"0x0083", "v8i", 2, {"", "1,1,1,2", "2,1,1,2", "4,1,1,2"}},
});

}  // namespace idistrun::job
