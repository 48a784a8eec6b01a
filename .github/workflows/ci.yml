name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: debian:12
      # The tests make nodes out of namespaces, and need a process 1 that reaps orphans.
      options: --privileged --init
    env:
      CCACHE_DIR: /cache/ccache
      CCACHE_MAXSIZE: 1G
      XDG_CACHE_HOME: /cache/xdg
    steps:
      - name: Install what a Debian machine has and its image lacks
        run: |
          apt-get update -qq
          apt-get install -qq --no-install-recommends ca-certificates git netbase procps python3 zstd
          git config --global --add safe.directory "$GITHUB_WORKSPACE"

      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Cache the toolchain and the libraries
        uses: actions/cache@v4
        with:
          path: |
            .tools/*
            !.tools/mamba
          key: tools-${{ runner.arch }}-${{ hashFiles('environment.yml', 'scripts/env/*.yml') }}

      - name: Restore compiled objects and clang-tidy's results
        uses: actions/cache/restore@v4
        with:
          path: /cache
          key: objects-${{ runner.arch }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: objects-${{ runner.arch }}-

      - run: .ci/run

      - name: Save them, also after a failure
        if: ${{ !cancelled() }}
        uses: actions/cache/save@v4
        with:
          path: /cache
          key: objects-${{ runner.arch }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: build/packages
