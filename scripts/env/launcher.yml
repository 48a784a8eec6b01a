# The launcher's libraries alone, for a build with the system's compiler. scripts/fetch-libraries installs them.
name: idistrun-launcher
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cli11>=2.4
  - fmt
  - libboost-headers>=1.81
  - mbedtls=3.6
  - nlohmann_json>=3.11
  - spdlog>=1.15 # older builds admit any fmt, and do not compile with a new one
  - tomlplusplus
  - yaml
