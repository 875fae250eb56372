"""Looks for secrets in what is about to be sent. Stagewise writes none, but a task or a source file may hold one."""

import os
import re

from stagewise import secret_values
from stagewise.errors import StagewiseError

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET(_\w+)?|PASS(WORD|WD)?|AUTH|(API|ACCOUNT|SAS)_?KEY)$")
_SHORTEST = 12  # a shorter value may be an ordinary word


class HoldsSecret(StagewiseError):
    """A file must not be sent."""


class SecretScan:
    """Takes a file's bytes in blocks. Weights are searched only for the secrets that the config names."""

    def __init__(self, subject: str, *, is_weights: bool = False) -> None:
        known = {} if is_weights else {value: name for name, value in os.environ.items() if _SECRET_NAME.search(name)}
        known = {value: name for value, name in known.items() if not name.startswith("STAGEWISE_")}
        known |= secret_values.values()
        self.subject = subject
        self.secrets = {os.fsencode(value): name for value, name in known.items() if len(value) >= _SHORTEST}
        self.overlap = max(map(len, self.secrets), default=0)
        self.tail = b""

    def update(self, block: bytes) -> None:
        for value, name in self.secrets.items():
            if value in block or value in self.tail + block[: self.overlap]:
                raise HoldsSecret(
                    f"{self.subject} holds the value of a secret ({name}), so it is not sent. Read it from the "
                    "environment, or by ${secret:NAME} in the config, and keep it out of what your code writes. "
                    "For a task, push: false sends no files."
                )
        self.tail = block[len(block) - self.overlap :]


def refuse_secrets_in(data: bytes, subject: str) -> None:
    SecretScan(subject).update(data)
