"""Chooses the modules that are gathered one at a time, and the parameters that cannot be sharded."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from stagewise.training.parallel.buckets import sparse_parameters

_LISTS = (nn.ModuleList, nn.Sequential)
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def entries_of_lists(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the entries of the outermost module lists. An entry that is itself a list of blocks yields its entries."""
    for name, child in model.named_children():
        child_path = f"{path}.{name}".lstrip(".")
        is_entry = isinstance(model, _LISTS) and not isinstance(child, _NEVER_CALLED)
        if is_entry and not _is_list_of_blocks(child):
            yield child_path, child
        else:
            yield from entries_of_lists(child, child_path)


def _is_list_of_blocks(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and len(module) > 1 and all(any(entry.children()) for entry in module)


def self_contained(root: nn.Module, candidates: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Return the candidates that have parameters, none tied to an outside module. The root gathers the rest."""
    everywhere = _owners(root)
    found: dict[str, nn.Module] = {}
    for name, module in candidates.items():
        within = _owners(module)
        is_closed = all(everywhere[parameter] == count for parameter, count in within.items())
        is_adapter_layer = hasattr(module, "base_layer")  # merging copies it, which FSDP forbids
        if within and is_closed and not is_adapter_layer and module not in found.values():
            found[name] = module
    return found


def _owners(module: nn.Module) -> Counter[nn.Parameter]:
    """Count the modules that directly own each parameter."""
    return Counter(parameter for part in module.modules() for parameter in part.parameters(recurse=False))


def indivisible(root: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that FSDP would reject, or whose hooks it would lose. These stay unsharded."""
    sizes: Counter[object] = Counter()
    for parameter in root.parameters():
        if parameter.requires_grad:
            sizes[parameter.dtype] += parameter.numel()
    usual_dtype = max(sizes, key=lambda dtype: sizes[dtype], default=None)
    return set(sparse_parameters(root)) | {
        parameter
        for parameter in root.parameters()
        if not (parameter.ndim and parameter.numel() and parameter.is_contiguous() and parameter.is_floating_point())
        or type(parameter) is not nn.Parameter
        or (parameter.requires_grad and parameter.dtype != usual_dtype)
        or parameter._backward_hooks  # noqa: SLF001
    }
