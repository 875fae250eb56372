"""The first task: the source code of Python's standard library, as one file of bytes for each split."""

import random
import sysconfig
from pathlib import Path

_LEFT_OUT = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}  # not its own, or generated


def collect_source(out: Path, validation_bytes: int) -> dict[str, int]:
    """Whole files go to one split or the other, so that no function is both trained and validated on."""
    library = Path(sysconfig.get_path("stdlib"))
    files = [path for path in sorted(library.rglob("*.py")) if _LEFT_OUT.isdisjoint(path.relative_to(library).parts)]
    random.Random(0).shuffle(files)
    validation = b"".join(path.read_bytes()[:4096] for path in files[::10])[:validation_bytes]
    training = b"".join(path.read_bytes() for number, path in enumerate(files) if number % 10)
    (out / "training.bin").write_bytes(training)
    (out / "validation.bin").write_bytes(validation)
    return {"training_bytes": len(training), "validation_bytes": len(validation)}
