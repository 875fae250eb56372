"""Runs CUDA's branches on a machine without a GPU. docs/design/gpus.md says what that shows, and what it cannot.

native/ fills the empty CUDA slots of a CPU build of PyTorch. startup/ goes on PYTHONPATH and PATH: it does the same for
`torch.cuda` in each process that imports torch, and stands in for nvidia-smi.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import uuid
from pathlib import Path

HERE = Path(__file__).parent
GPUS = 2


def build():
    """Compile the library, unless that is done for this source and this PyTorch."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    sources = b"".join(file.read_bytes() for file in sorted((HERE / "native").iterdir()))
    name = hashlib.sha256(f"{torch} {importlib.metadata.version('torch')}".encode() + sources).hexdigest()[:12]
    library = HERE.parents[1] / "build" / f"cuda-emulator-{name}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        compiling = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{torch}/include", f"-I{sys.prefix}/include"]
        linking = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run(["g++", *compiling, HERE / "native/emulator.cpp", *linking, "-o", partial], check=True)
        partial.rename(library)
    return library


def with_emulator(environment):
    """The environment of a process that is to see emulated GPUs."""
    paths = {name: [str(HERE / "startup"), environment.get(name)] for name in ("PATH", "PYTHONPATH")}
    paths = {name: os.pathsep.join(filter(None, folders)) for name, folders in paths.items()}
    emulator = {
        "CUDA_EMULATOR": str(build()),
        "CUDA_EMULATOR_GPUS": str(GPUS),
        "CUDA_EMULATOR_MACHINE": uuid.uuid4().hex,
    }
    return {**environment, **paths, **emulator}
