"""Installs the lowest versions that pyproject.toml allows, for the core and then each extra alone, and tests each.

Usage: python .ci/lowest.py FOLDER [EXTRA ...], where FOLDER is for the environment. One environment is changed from
each extra to the next, so JAX is unpacked and compiled once. The emulators of S3 and GCS run here, outside it.
"""

import logging
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from gcp_storage_emulator.server import create_server
from moto.server import ThreadedMotoServer
from uv import find_uv_bin

ROOT = Path(__file__).absolute().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOR_CONTRIBUTORS = ("test", "frameworks", "maxtext", "docs", "lint", "lowest", "benchmark")
EXTRAS = [name for name in PROJECT["optional-dependencies"] if name not in FOR_CONTRIBUTORS]

# No client may look for a cloud's metadata address, or report its use.
QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
}


def uv(*arguments: object, given: str = "") -> str:
    command = [find_uv_bin(), "--quiet", *map(str, arguments)]
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def install(python: Path, extra: str) -> list[str]:
    """Makes the environment hold this extra and no other. Returns the versions of the packages that it names."""
    wheels = ("--python", python, "--only-binary", ":all:")
    chosen = () if extra == "core" else ("--extra", extra)
    pins = uv("pip", "compile", ROOT / "pyproject.toml", *chosen, *wheels, "--resolution", "lowest-direct")
    if re.search(r"^(torch|nvidia)", pins, re.MULTILINE):
        sys.exit(f"the extra {extra} would install PyTorch or CUDA, which take several GB")
    uv("pip", "sync", "-", *wheels, given=pins)
    wanted = PROJECT["dependencies"] if extra == "core" else PROJECT["optional-dependencies"][extra]
    names = {re.split(r"[^\w.-]", requirement)[0].replace(".", "-") for requirement in wanted}
    return [pin for pin in pins.splitlines() if pin.partition("==")[0] in names]


def passes(python: Path, extra: str, settings: dict[str, str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"JAXSTREAM_CACHE": f"{folder}/cache", "HF_HOME": f"{folder}/hub", "NUMBA_CACHE_DIR": folder}
        environment = {**os.environ, **QUIET, **caches, **settings, "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [python, ROOT / ".ci/extras.py", extra]
        run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if run.returncode:
        print(run.stdout, run.stderr, flush=True)
    return run.returncode == 0


def main(folder: str, *extras: str) -> None:
    python = Path(folder).absolute() / "bin/python"
    uv("venv", "--allow-existing", "--python", sys.executable, folder)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    s3.start()
    with socket.create_server(("127.0.0.1", 0)) as free:
        gcs_port = free.getsockname()[1]
    ports = {"S3_PORT": str(s3.get_host_and_port()[1]), "GCS_PORT": str(gcs_port)}
    failed = []
    with create_server("127.0.0.1", gcs_port, in_memory=True):
        for extra in extras or ["core", *EXTRAS]:
            began = time.monotonic()
            pins = install(python, extra)
            if not passes(python, extra, ports):
                failed.append(extra)
            verdict = "FAILED" if extra in failed else "ok"
            print(f"{extra:<10} {verdict:<6} {time.monotonic() - began:3.0f} s  {' '.join(pins)}", flush=True)
    s3.stop()
    if failed:
        sys.exit(f"these fail on their lowest versions: {', '.join(failed)}; mend the code, or raise a bound")


if __name__ == "__main__":
    main(*sys.argv[1:])
