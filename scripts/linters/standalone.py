"""Checks that each source compiles by itself. In a unity build it can lean on what its neighbours include.

Nearly all the time goes to a few headers of other projects. Sources that include the same of these share a
precompiled header of exactly those, so that none sees a declaration that it did not ask for.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from database import ROOT, Entry, read_entries

COSTLY = [
    "ATen/core/Tensor.h",
    "torch/nn/module.h",
    "torch/torch.h",
    "torch/csrc/distributed/c10d/Backend.hpp",
    "nlohmann/json.hpp",
    "boost/asio/any_io_executor.hpp",
    "boost/asio/ip/tcp.hpp",
    "fmt/format.h",
    "chrono",
]
FEWEST_SHARERS = 3


class Compiler:
    def __init__(self, entries: dict[str, Entry], environment: Path) -> None:
        self.entries = entries
        # g++ searches its own environment unasked, so the compile commands do not name it.
        self.common = ["clang++", "-std=c++20", "-w", f"-isystem{environment / 'include'}"]

    def run(self, like: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Compiles with the search path and the macros of the source `like`."""
        flags = re.findall(r" (-I|-D|-isystem) ?(\S+)", self.entries[like]["command"])
        words = [flag + value.replace("\\", "") for flag, value in flags]
        return subprocess.run([*self.common, *words, *arguments], capture_output=True, text=True)

    def costly_headers(self, file: str) -> tuple[str, ...]:
        included = self.run(file, "-M", file).stdout.split()
        return tuple(header for header in COSTLY if any(path.endswith("/" + header) for path in included))

    def errors(self, headers: tuple[str, ...], files: list[str], pool: ThreadPoolExecutor) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            shared = []
            if len(files) >= FEWEST_SHARERS:
                text, precompiled = Path(folder, "shared.hpp"), f"{folder}/shared.pch"
                text.write_text("".join(f"#include <{header}>\n" for header in headers))
                self.run(files[0], "-c", "-fpch-instantiate-templates", str(text), "-o", precompiled).check_returncode()
                shared = ["-include-pch", precompiled]
            runs = pool.map(lambda file: self.run(file, "-fsyntax-only", *shared, file), files)
            results = dict(zip(files, runs, strict=True))
        return [f"{file} does not compile by itself:\n{run.stderr}" for file, run in results.items() if run.returncode]


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("--environment", type=Path, required=True)
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT])
    arguments = parser.parse_args()

    entries = read_entries(arguments.paths)
    compiler = Compiler(entries, arguments.environment)
    groups = defaultdict(list)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for file, headers in zip(entries, pool.map(compiler.costly_headers, entries), strict=True):
            groups[headers].append(file)
        errors = [error for headers, files in groups.items() for error in compiler.errors(headers, files, pool)]
    print(f"{len(entries) - len(errors)} of {len(entries)} sources compile by themselves")
    return "\n".join(errors) or (None if entries else "no source was found")


if __name__ == "__main__":
    sys.exit(main())
