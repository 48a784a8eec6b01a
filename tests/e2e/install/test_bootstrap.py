"""scripts/tools.sh on a machine that has no micromamba, mamba or conda."""

import hashlib
import platform

import pytest
from harness import ROOT

# Stands in for a release of micromamba: `env create --yes --quiet --prefix PREFIX --file FILE`.
INSTALLER = '#!/bin/sh\nmkdir -p "$6" && echo "$MAMBA_ROOT_PREFIX" > "$6/root"\n'


@pytest.mark.release
@pytest.mark.parametrize("intact", [True, False])
def test_micromamba_is_fetched_into_the_checkout_and_checked(local, intact):
    name = "micromamba-linux-" + {"x86_64": "64"}.get(platform.machine(), platform.machine())
    local.write(f"releases/{name}", INSTALLER + ("" if intact else "# altered\n"))
    local.write(f"releases/{name}.sha256", hashlib.sha256(INSTALLER.encode()).hexdigest())
    server = local.start("python", "-u", "-m", "http.server", "--bind", "127.0.0.1", "--directory", "releases", 0)
    port = server.wait_for(r"port (\d+)")[0]

    tools = local.folder / "tools"
    environment = {"IDIST_TOOLS": tools, "IDIST_MICROMAMBA_RELEASES": f"http://127.0.0.1:{port}"}
    hide = 'command() { [[ $2 != micromamba ]] && builtin command "$@"; }'
    script = f'set -euo pipefail; {hide}; source "$0/scripts/tools.sh"; use_build_environment'
    result = local.run("bash", "-c", script, ROOT, env=environment, code=0 if intact else 1)
    server.signal()
    server.wait(None)
    if intact:
        assert (tools / "env" / "root").read_text() == f"{tools}/mamba\n"
    else:
        assert "does not match its checksum" in result.err and not (tools / "bin" / "micromamba").exists()
