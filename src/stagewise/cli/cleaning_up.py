"""`stagewise clean`: lists what is no longer needed, here or on the remote, and removes it."""

from collections.abc import Callable, Iterator
from functools import partial

from stagewise.cli.remote_commands import remote_leftovers
from stagewise.store import cleaning
from stagewise.store.folders import Store
from stagewise.terminal import size_text
from stagewise.workflow.configs_in_use import wanted_by_configs


def clean_up(*, delete: bool, on_remote: bool) -> Iterator[str]:
    """Yield the lines to print."""
    found: list[tuple[int, str, Callable[[], None]]]
    if on_remote:
        found = [(one.size, f"{address} {one.name}  {one.what}", one.remove) for address, one in remote_leftovers()]
    else:
        leftovers = cleaning.leftovers(Store(), *wanted_by_configs(Store()))
        found = [
            (size, f"{one.path}  {one.what}", partial(cleaning.remove, Store(), one))
            for one, size in zip(leftovers, cleaning.sizes(leftovers), strict=True)
        ]
    for size, description, remove in found:
        yield f"{size_text(size):>8}  {description}"
        if delete:
            remove()
    total = size_text(sum(size for size, _, _ in found))
    if not found:
        yield "There is nothing to clean."
    elif delete:
        yield f"Removed {total}."
    else:
        yield f"{total} in all. Nothing was removed; --delete does that."
