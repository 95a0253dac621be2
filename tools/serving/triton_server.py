"""Starts the tritonserver of NVIDIA's nvidia-pytriton package, on loopback, for demos and tests.

python -m specc.tools.serving.triton_server REPOSITORY [TRITON'S FLAGS], in `make triton`'s
environment: the Python backend of that release needs NumPy 1.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def main(repository: str, *flags: str) -> None:
    packages = Path(sysconfig.get_path("platlib"))
    home = packages / "pytriton" / "tritonserver"
    stub = home / "python_backend_stubs" / sysconfig.get_python_version()
    if not stub.is_dir():
        sys.exit("this Python has no tritonserver; run `make triton`, and use build/triton's")
    if not (home / "backends/python/triton_python_backend_stub").exists():
        shutil.copy(stub / "triton_python_backend_stub", home / "backends/python")

    def before(variable: str, *folders: object) -> str:
        return os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(variable)])))

    libraries = (packages / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR"))
    environment = os.environ | {
        "PATH": before("PATH", Path(sys.executable).parent),  # The stub finds packages there.
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", *libraries),
    }
    command = [
        str(home / "bin" / "tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={home / 'backends'}",
        *(f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")),
        *flags,
    ]
    os.execve(command[0], command, environment)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
