"""Applies `holdout` and `blocks` to a dataset."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from stagewise.config.schema.sections import Holdout
from stagewise.config.schema.value_types import Split
from stagewise.data.combinators import Combine, Mix, Weighted
from stagewise.data.data_sources import is_stream, set_epoch
from stagewise.data.orders import shuffled
from stagewise.data.seeds import derive_seed
from stagewise.data.tabular.blocks import Blocks
from stagewise.data.tabular.rows import Rows, Samples
from stagewise.data.tabular.tables import Table, TableLayout
from stagewise.errors import StagewiseError, some_of


def tables_in(provider: Any) -> Iterator[Table]:
    """Yield the tables in a dataset, looking through wrappers and combinations."""
    if isinstance(provider, Table):
        yield provider
    elif isinstance(provider, Prepared | Weighted | Subset):
        yield from tables_in(provider.dataset)
    elif isinstance(provider, Mix | Combine | ConcatDataset):
        members = provider.datasets
        if isinstance(members, Mapping):
            members = [members[name] for name in sorted(members)]
        for member in members:
            yield from tables_in(member)


def align_tables(provider: Any, training: TableLayout | None, *, may_drop_columns: bool, by_name: bool) -> None:
    """Give every table the column order of the training table, as the model takes columns by position.

    `by_name` means that blocks select the columns, and raise their own error for a missing one.
    """
    for table in tables_in(provider):
        if training is None:
            training = table.layout()
        elif may_drop_columns or len(table.names) == len(training.names):
            table.read_like(training)
            lacking = [name for name in training.names if not table.find(name)]
            if lacking and may_drop_columns and not by_name:
                raise StagewiseError(
                    f"{table.path} lacks {some_of(lacking)}, which the training table has, so the model would get "
                    "the wrong columns. Give both tables the same columns, under the same names."
                )


def _require_index(dataset: Any, section: str) -> None:
    if is_stream(dataset):
        raise StagewiseError(f"{section} needs a dataset with __len__ and __getitem__, not a {type(dataset).__name__}.")


class _ForwardsAttributes:
    """Mixin that forwards attribute access to the wrapped dataset, which is what the user's hooks expect."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(vars(self)["dataset"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(vars(self)["dataset"], name, value)


class _Portion(_ForwardsAttributes, Subset[Any]):
    def __init__(self, dataset: Any, indices: list[int]) -> None:
        vars(self).update(dataset=dataset, indices=indices)


def portion(dataset: Any, holdout: Holdout, split: Split) -> Any:
    """Return a split's samples. Test samples come first, so they stay the same if the validation fraction changes."""
    _require_index(dataset, "holdout")
    size = len(dataset)
    test, validation = (max(1, round(size * part)) if part else 0 for part in (holdout.test, holdout.validation))
    bounds = {"test": (0, test), "validation": (test, test + validation), "training": (test + validation, size)}
    start, stop = bounds[split]
    if test + validation >= size:
        raise StagewiseError(f"holdout leaves none of the {size} samples to train on.")
    rows = sorted(shuffled(size, derive_seed(holdout.seed, "holdout"), start, stop))
    return dataset.take(rows) if isinstance(dataset, Table) else _Portion(dataset, rows)


def rows_of(dataset: Any) -> Rows:
    _require_index(dataset, "blocks")
    return dataset if isinstance(dataset, Table) else Samples([dataset[index] for index in range(len(dataset))])


class Prepared(_ForwardsAttributes, Dataset[Any]):
    """A dataset with its blocks applied: once for a table, but on each load for other data, which may be augmented."""

    dataset: Any
    blocks: Blocks
    whole: tuple[Any, Any] | None

    def __init__(self, dataset: Any, blocks: Blocks) -> None:
        _require_index(dataset, "blocks")
        whole = (blocks.inputs(dataset), blocks.targets(dataset)) if isinstance(dataset, Table) else None
        vars(self).update(dataset=dataset, blocks=blocks, whole=whole)

    def __len__(self) -> int:
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        set_epoch(self.dataset, epoch)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if self.whole:
            return [_sample(*self.whole, index) for index in indices]
        rows = Samples([self.dataset[index] for index in indices])
        inputs, targets = self.blocks.inputs(rows), self.blocks.targets(rows)
        return [(*_sample(inputs, targets, at), *sample[2:]) for at, sample in enumerate(rows.samples)]


def _sample(inputs: Any, targets: Any, at: int) -> tuple[Any, Any]:
    if isinstance(inputs, dict):
        return {name: part[at] for name, part in inputs.items()}, targets[at]
    return inputs[at], targets[at]
