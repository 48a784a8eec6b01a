# What building and testing need. scripts/build creates this environment in .tools/env.
name: idistrun
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain. The old sysroot keeps the launcher runnable on any glibc from 2.28.
  - gxx=14
  - sysroot_linux-64=2.28
  - cmake>=3.25
  - ninja
  - ccache
  # Libraries
  - libtorch=2.14.*=cpu*
  - cli11>=2.4
  - libboost-headers>=1.81
  - spdlog
  - nlohmann_json>=3.11
  - tomlplusplus
  - yaml
  - mbedtls=3.6
  - zlib
  - mpich
  # Tests, with the real peers that they compare against
  - catch2=3
  - python=3.13
  - pytorch=2.14.*=cpu*
  - pytorch-ignite
  - pytest
  - pytest-xdist
  - pyyaml
  - tqdm
  - rich
  - pyte
  - cloudpickle
  - clearml
