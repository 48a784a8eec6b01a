# The linters, and clang for the sanitizers and libFuzzer. Kept apart so that a plain build does not download them.
name: idistrun-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22.1.0
  - clangxx=22.1.0
  - compiler-rt=22.1.0
  - ruff=0.16
  - mypy=2
  - shellcheck=0.11
