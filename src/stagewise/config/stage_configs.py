"""Gives each stage its parent, its inherited settings, its range of steps, and its own tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stagewise.config.composing.compositions import Composition, Compositions, compose_sections
from stagewise.config.composing.run_values import has_run_values
from stagewise.config.interpolation import Resolver
from stagewise.config.names import STAGE_SOURCE, safe_name
from stagewise.config.result_references import Reference, ResultNames, ResultUse, uses_in, where_used
from stagewise.config.schema.consistency import check_consistency, check_skips
from stagewise.config.schema.ramp_checks import check_inherited_ramps, check_ramps
from stagewise.config.schema.schema_errors import keys_of, refuse_unknown_keys, validate
from stagewise.config.schema.settings import Length, Settings, Shared
from stagewise.config.schema.value_types import EVALUATED
from stagewise.config.stage_entries import StageEntry, whole_number
from stagewise.config.task_configs import TaskConfig, task_config
from stagewise.config.tree import TARGET, Node, merge
from stagewise.config.untracked import checked_keys
from stagewise.errors import did_you_mean

SHARED = keys_of(Shared)
# At the top level, these keys apply to only one stage.
OF_FIRST_STAGE = ("init", "zero", "continue")
OF_LAST_STAGE = ("export",)
_NOT_SETTINGS = ("name", "parent", "compose", "repeat", "tasks", "promote")
STAGE_LEVEL = [*_NOT_SETTINGS, *(key for key in keys_of(Settings) if key != "debug")]
EVALUATION = "evaluation-"
"""The prefix of an evaluation's name, in its file name and in the keys of `StageConfig.uses`."""

_LENGTH = keys_of(Length)
_NO_PARENT = "none"
_NOT_FOR_TRAINING = ("vars", "data", "metrics", "evaluations", "export")
Dependencies = Mapping[str, Mapping[str, Node]]
"""For each name, the names that it depends on, and where the config says so."""


@dataclass(frozen=True)
class StageConfig:
    """One stage, with the settings that it inherits and its references resolved."""

    name: str
    settings: Settings
    tree: Node
    tree_as_named: Node  # `tree` before named callbacks and loggers are turned into lists
    parent: Reference | None
    start: int | None  # unknown after a stage that is measured in epochs or tokens, or whose end is not fixed
    end: int | None
    earliest_end: int  # assumes one step per epoch
    length_readers: list[str]  # the dotted keys that refer to the stage's length
    sources: dict[str, Reference]  # `stage:<name>` -> stage, for each one that `init` or `average` names
    refers_to_results: bool  # anywhere, even in `vars`
    has_run_values: bool  # such as Hydra's output folder
    uses: dict[str, list[ResultUse]]  # by purpose: training, fit, validation, test, export, and each evaluation
    references: dict[Reference, Node]  # the results that must be planned first, and where each is named
    tasks: list[TaskConfig]  # its own
    promote: Node | None  # holds the number of variants that go on from it

    @property
    def evaluation_references(self) -> dict[Reference, Node]:
        """The results that `evaluations` refers to. Training does not need them, so they may depend on this stage."""
        uses = [use for purpose, listed in self.uses.items() if purpose.startswith(EVALUATION) for use in listed]
        return {use.reference: where_used(self.tree, use.reference) for use in uses}


@dataclass(frozen=True)
class _Entry:
    """One stage, and its place among the others."""

    written: StageEntry
    parent: Reference | None
    above: list[str]  # the names of the stages that are written above it
    is_last: bool

    @property
    def node(self) -> Node:
        return self.written.node


@dataclass(frozen=True)
class _Scope:
    """What a stage's references can name besides its settings. Its children inherit it with those settings."""

    names: ResultNames
    values: dict[str, Node]  # `round`, within and after a stage that repeats
    tasks: dict[str, Reference]  # its ancestors' own tasks, by their short names

    def entering(self, entry: StageEntry) -> "_Scope":
        values = {**self.values, "round": entry.node.with_value(entry.round)} if entry.round else self.values
        tasks = {safe_name(written): Reference(name) for written, name in entry.tasks.items()}
        return _Scope(self.names, values, {**self.tasks, **tasks})


def stage_configs(
    root: Node, written: list[StageEntry], run_name: Node, names: ResultNames, compositions: Compositions
) -> list[StageConfig]:
    """Return the stages, parents first. Each inherits its parent's shared settings and may override them."""
    entries = _entries(root, written, names)
    parents = {
        name: {entry.parent.name: entry.node.nearest("parent")} if entry.parent else {}
        for name, entry in entries.items()
    }
    top_level = _override(root.with_value({"name": run_name}), root)
    shared: dict[str, Node] = {}
    composing: dict[str, list[Node]] = {}  # by stage, the inherited `compose` sections and then its own
    scopes: dict[str, _Scope] = {}
    stages: dict[str, StageConfig] = {}
    for name in in_dependency_order(parents):
        entry = entries[name]
        shared[name] = _override(shared[entry.parent.name] if entry.parent else top_level, entry.node)
        tree = entry.node.with_value({**shared[name].value, **_unshared(root, entry)})
        inherited = composing[entry.parent.name] if entry.parent else compose_sections(root)
        composing[name] = inherited + compose_sections(entry.node)
        outer = scopes[entry.parent.name] if entry.parent else _Scope(names, {}, {})
        scopes[name] = outer.entering(entry.written)
        composed = compositions.of(composing[name], tree.with_value({**tree.value, **scopes[name].values}))
        parent = stages[entry.parent.name] if entry.parent else None
        stages[name] = _stage(root, entry, tree, parent, outer, composed)
    return list(stages.values())


def _entries(root: Node, written: list[StageEntry], names: ResultNames) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for entry in written:
        refuse_unknown_keys(entry.node, STAGE_LEVEL)
        above = list(entries)
        entries[entry.name] = _Entry(entry, _parent(root, entry.node, above, names), above, entry is written[-1])
    return entries


def _parent(root: Node, entry: Node, above: list[str], names: ResultNames) -> Reference | None:
    node = entry.child("parent")
    if node is None or node.value is None:
        return Reference(above[-1]) if above else None
    text = Resolver(root).resolve(node, ("parent",)).value
    if not isinstance(text, str):
        raise node.error("should name one stage, or be none. To join several stages, use `average`.")
    if text != _NO_PARENT:
        return names.find_stage(text, node)
    if _NO_PARENT in names.stages.values():
        raise node.error('is none, but a stage is also called "none". Rename that stage.')
    return None


def _unshared(root: Node, entry: _Entry) -> dict[str, Node]:
    """The settings that belong to this stage alone."""
    found = {key: node for key, node in entry.node.children() if key not in (*SHARED, *_NOT_SETTINGS)}
    if not entry.above:
        found |= _from_top_level(root, entry.node, OF_FIRST_STAGE, "first")
    if entry.is_last:
        found |= _from_top_level(root, entry.node, OF_LAST_STAGE, "last")
    if "average" in found and found["average"].value and ("handoff" not in found or found["handoff"].value is None):
        found["handoff"] = found["average"].with_value("weights")  # an average has no optimizer state
    return found


def _from_top_level(root: Node, entry: Node, keys: Sequence[str], which_stage: str) -> dict[str, Node]:
    """Return the top-level values of `keys`, which apply to this stage."""
    found: dict[str, Node] = {key: root.value[key] for key in keys if key in root.value}
    for key, node in found.items():
        if repeated := entry.child(key):
            raise repeated.error(f"repeats the {key} at {node.location}, which belongs to the {which_stage} stage.")
    return found


def _override(shared: Node, entry: Node) -> Node:
    """Merge the shared settings that `entry` has into `shared`."""
    overrides = {key: node for key, node in entry.children() if key in SHARED}
    scopes = [key for key in ("trainable", "frozen") if key in overrides]
    if len(scopes) == 2 and all(overrides[key].value is not None for key in scopes):
        raise overrides["frozen"].error("cannot be combined with trainable. Give one: each implies the other.")
    # Either key replaces both, so that nothing stays frozen from an earlier stage by accident.
    # So does an adapter that comes or goes.
    switches_adapter = "adapter" in overrides and _has_adapter(entry) != _has_adapter(shared)
    replaced = ["trainable", "frozen"] if scopes or switches_adapter else []
    # An objective takes the place of inherited losses, and the other way round.
    given = {key for key, node in overrides.items() if node.value}
    replaced += ["loss", "losses"] * ("objective" in given) + ["objective"] * bool(given & {"loss", "losses"})
    kept = {key: node for key, node in shared.children() if key not in replaced}
    return merge(shared.with_value(kept), entry.with_value(overrides))


def _has_adapter(settings: Node) -> bool:
    node = settings.child("adapter")
    return node is not None and node.value is not None


def _stage(
    root: Node, entry: _Entry, tree: Node, parent: StageConfig | None, outer: _Scope, composed: Composition
) -> StageConfig:
    """`tree` holds all of the stage's settings, and `outer` is its parent's scope."""
    own = outer.entering(entry.written)
    aliases = {**own.tasks, entry.written.short_name: Reference(entry.written.name)}
    names = own.names.within_stage(aliases, entry.parent)
    scope = {**tree.value, **own.values}
    start, earliest_start = _start(entry, tree, parent)
    length = _length(Resolver(tree.with_value(scope), composed=composed), entry.parent, start, earliest_start)
    end = length.until_step
    if start is not None and length.steps is not None:
        end = start + length.steps
    if start is not None and end is not None:  # both forms of the length can be referred to, whichever was written
        scope["steps"] = tree.with_value(end - start)
        scope["until_step"] = tree.with_value(end)
    resolver = Resolver(tree.with_value(scope), names, composed)
    tree = tree.with_value({key: resolver.resolve(node, (key,)) for key, node in tree.children() if key != "name"})
    as_named = tree
    tree = _with_object_lists(as_named)
    settings = validate(Settings, tree)
    if settings.untracked:
        untracked = checked_keys(as_named, list(_named_objects(as_named, "callbacks")))
        settings = settings.model_copy(update={"untracked": untracked})
    check_consistency(settings, tree, has_parent=parent is not None)
    check_skips(settings, tree, start or 0, end)
    check_ramps(settings, tree, start or 0, None if settings.monitors else end)

    if parent:
        check_inherited_ramps(settings, tree, entry.node.child("ramps"), parent.settings)
    sources = _sources(entry, settings, tree, names)
    uses = _uses(settings) if resolver.has_found_results else {}
    references = {entry.parent: entry.node.nearest("parent")} if entry.parent else {}
    references.update(sources.values())
    for purpose in ("training", *EVALUATED, "export"):
        references.update({use.reference: where_used(tree, use.reference) for use in uses.get(purpose, ())})
    tasks = []
    for written, name in entry.written.tasks.items():
        # Within a task, its short name keeps its earlier meaning, such as the same task of the round before.
        earlier = {key: found for key, found in aliases.items() if found.name != name}
        of_task = own.names.within_stage({**outer.tasks, **earlier}, entry.parent)
        values = {**scope, "tasks": entry.node.value["tasks"], "debug": root.child("debug") or root.with_value(False)}
        tasks.append(task_config(tree.with_value(values), written, name, of_task, composed))
    promote = whole_number(root, entry.node, "promote", "the number of variants that go on")
    return StageConfig(
        name=entry.written.name,
        settings=settings,
        tree=tree,
        tree_as_named=as_named,
        parent=entry.parent,
        start=start,
        end=end,
        earliest_end=end or earliest_start + (length.steps or length.epochs or min(1, length.tokens or 0)),
        length_readers=sorted(resolver.length_readers),
        sources={source: reference for source, (reference, _) in sources.items()},
        refers_to_results=resolver.has_found_results,
        has_run_values=bool(composed.referred) and _checked_run_values(tree),
        uses=uses,
        references=references,
        tasks=tasks,
        promote=entry.node.value["promote"].with_value(promote) if promote else None,
    )


def _checked_run_values(tree: Node) -> bool:
    """Whether the stage uses Hydra's run values. Raises if they occur in the path of an input file."""
    for key in ("init", "continue", "track"):
        if (node := tree.child(key)) and has_run_values(node.plain()):
            raise node.error(
                "names a file by the time or by Hydra's output folder, which are new in each run. Write its path."
            )
    return has_run_values(tree.plain())


def _start(entry: _Entry, tree: Node, parent: StageConfig | None) -> tuple[int | None, int]:
    """Return the stage's start step (None if the config alone cannot tell) and its earliest possible start."""
    if entry.parent and entry.parent.step is not None:
        return entry.parent.step, entry.parent.step
    if parent:
        start = None if parent.settings.has_variable_end else parent.end
        return start, parent.earliest_end
    start = None if tree.child("continue") else 0
    return start, 0


def _length(resolver: Resolver, parent: Reference | None, start: int | None, earliest_start: int) -> Length:
    tree = resolver.root
    written = {key: resolver.resolve(node, (key,)) for key, node in tree.children() if key in _LENGTH}
    length = validate(Length, tree.with_value(written))
    given = list(length.model_dump(exclude_none=True))
    if len(given) != 1:
        found = " and ".join(given) or "no length"
        raise tree.error(f"has {found}. Give exactly one of until_step, steps, epochs or tokens.")
    if length.until_step is not None and length.until_step < earliest_start:
        parent_end = f"{earliest_start} or later" if start is None else earliest_start
        raise written["until_step"].error(
            f'is {length.until_step}, but stage "{parent}" already ends at {parent_end}.\n'
            "until_step counts from the start of the run; "
            f"for {length.until_step} more steps, write steps: {length.until_step}."
        )
    return length


def _named_objects(tree: Node, section: str) -> dict[str, Node]:
    """Return the objects of a mapping section, sorted by name so that key order cannot affect a result."""
    node = tree.child(section)
    if node is None or not isinstance(node.value, dict):
        return {}
    if node.child(TARGET):
        return {"": node}
    return {str(name): node.value[name] for name in sorted(node.value, key=str) if node.value[name].value is not None}


def _with_object_lists(tree: Node) -> Node:
    """The tree with its callbacks and its loggers as lists."""
    lists = {
        section: node.with_value(list(_named_objects(tree, section).values()))
        for section, node in tree.children()
        if section in ("callbacks", "loggers") and isinstance(node.value, dict)
    }
    return tree.with_value({**tree.value, **lists})


def _sources(entry: _Entry, settings: Settings, tree: Node, names: ResultNames) -> dict[str, tuple[Reference, Node]]:
    """The stages whose weights `average` and `init` take, each with the node that names it."""
    found = {}
    for member in settings.average:
        node = tree.nearest("average", member)
        found[STAGE_SOURCE + member] = names.find_stage(member, node), node
    for index, init in enumerate(settings.init):
        if init.source.startswith(STAGE_SOURCE):
            node = tree.nearest("init", index, "from")
            found[init.source] = _stage_above(init.source.removeprefix(STAGE_SOURCE), entry.above, node, names), node
    return found


def _stage_above(text: str, above: list[str], node: Node, names: ResultNames) -> Reference:
    if safe_name(text) in above:
        return Reference(safe_name(text))
    wanted = safe_name(text.rpartition("@")[0] or text)
    if names.aliases.get(wanted, Reference(wanted)).name not in above:
        raise node.error(f'names "{wanted}", which is no earlier stage.{did_you_mean(wanted, above)}')
    return names.find_stage(text, node)


def _uses(settings: Settings) -> dict[str, list[ResultUse]]:
    """The results that each of the stage's jobs reads."""
    for_training = {key: value for key, value in settings.plain().items() if key not in _NOT_FOR_TRAINING}
    read: dict[str, object] = {
        "training": [for_training, settings.split("training")],
        "fit": [for_training.get("blocks"), for_training.get("continue"), settings.split("training")],
        "export": settings.export.tokenizer,
    }
    for split in EVALUATED:
        read[split] = [settings.split(split), settings.metrics]
    for name, evaluation in settings.evaluations.items():
        evaluated = settings.for_evaluation(name)
        read[EVALUATION + name] = [evaluated.split(evaluation.split), evaluated.metrics]
    uses = {purpose: list(dict.fromkeys(uses_in(value))) for purpose, value in read.items()}
    return {purpose: listed for purpose, listed in uses.items() if listed}


def in_dependency_order(dependencies: Dependencies) -> list[str]:
    """The names in their given order, as far as their dependencies allow. Raises a ConfigError for a cycle."""
    ordered: dict[str, None] = {}

    def visit(name: str, path: list[str]) -> None:
        if name in ordered:
            return
        for needed, node in dependencies[name].items():
            if needed in (*path, name):
                cycle = [*path, name][[*path, name].index(needed) :]
                raise node.error(_cycle_message(cycle))
            visit(needed, [*path, name])
        ordered[name] = None

    for name in dependencies:
        visit(name, [])
    return list(ordered)


def _cycle_message(cycle: list[str]) -> str:
    chain = ", which needs ".join([*cycle[1:], cycle[0]])
    return (
        f"closes a cycle: {cycle[0]} needs {chain}. Remove one of these references. A stage also needs its parent, "
        "which is the stage above it unless `parent` is set, and inherits references from that and the top level."
    )
