"""Looks into a file that Stagewise has saved with `torch.save`, without torch, and without running anything."""

import array
import io
import pickle
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class SkimmedTensor:
    """Stands in the place of a tensor."""

    storage: str  # the name of its class, such as FloatStorage
    shape: tuple[int, ...]
    file: Path
    member: str  # of the zip file

    def whole_numbers(self) -> list[int]:
        """Those in its storage; none unless they have 32 or 64 bits."""
        if not (code := {"LongStorage": "q", "IntStorage": "i"}.get(self.storage)):
            return []
        with zipfile.ZipFile(self.file) as archive:
            return list(array.array(code, archive.read(self.member)))


class _Anything(dict[Any, Any]):
    """Stands in for each class and function that the file names."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__()


class _Skimmer(pickle.Unpickler):
    def __init__(self, pickled: bytes, file: Path, folder: str) -> None:
        super().__init__(io.BytesIO(pickled))
        self.file = file
        self.folder = folder

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return self._tensor
        return name if name.endswith("Storage") else _Anything

    def persistent_load(self, identity: Any) -> Any:
        return identity

    def _tensor(self, storage: Any, offset: int, shape: Any, *_: Any) -> SkimmedTensor:
        return SkimmedTensor(storage[1], tuple(shape), self.file, f"{self.folder}data/{storage[2]}")


def skim(file: Path, only_with: bytes) -> dict[str, Any] | None:
    """Its contents; empty if those bytes are not among them, which is quick to tell. None if it cannot be read."""
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # damage can show as any error
        (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        pickled = archive.read(member)
        return dict(_Skimmer(pickled, file, member.removesuffix("data.pkl")).load()) if only_with in pickled else {}
    return None
