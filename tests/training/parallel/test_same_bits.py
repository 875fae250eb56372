"""Any number of processes, under any strategy, ends with the bits of one."""

import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import forks
import towers
from harness import bits, config, load, result, stop_at, train, train_on, uninterrupted
from stagewise.checkpoints.storage import load_checkpoint, save_checkpoint
from stagewise.data.seeds import derive_seed, reseed
from tower_setups import TOWERS, assert_same, kill_after, learner, stack, tower

STRATEGIES = ("ddp", "zero", "fsdp")
NOT_BIT_IDENTICAL = "bit-identical on a different number of processes"


def through(chosen, hardware, cuts, **trainer):
    """Train on each count and strategy in turn, with a kill between them. Returns the result, and its validations."""
    for (processes, strategy), cut in zip(hardware, [*cuts, None], strict=True):
        if cut is not None:
            kill_after(cut)
        folder = train_on(processes, chosen, strategy=strategy, **trainer)
        assert folder.record().state == ("done" if cut is None else "failed"), folder.record().error
        assert cut is None or Path("trouble").read_text() == ""
        assert "Since the checkpoint" not in forks.LOG.read_text()
    return with_validations(folder)


def with_validations(folder):
    return {**result(folder.path), "validations": load(folder.path)["stagewise"]["selection"]["validations"]}


def check_property(name, hardware, cuts, **trainer):
    with tempfile.TemporaryDirectory(dir=".") as first, chdir(first):
        found = through(TOWERS[name], hardware, cuts, **trainer)
    with tempfile.TemporaryDirectory(dir=".") as second, chdir(second):
        assert_same(found, with_validations(train(TOWERS[name])))


@pytest.mark.slow
@settings(max_examples=6)
@given(
    st.sampled_from(list(TOWERS)),
    st.lists(st.tuples(st.sampled_from([2, 3, 4, 6, 1]), st.sampled_from(STRATEGIES)), min_size=3, max_size=3),
    st.lists(st.integers(1, 4), min_size=2, max_size=2, unique=True).map(sorted),
)
def test_counts_strategies_and_cuts_change_no_bit(name, hardware, cuts):
    check_property(name, hardware, cuts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hardware"),
    [
        ("masked, clipped and averaged", [(6, "fsdp"), (4, "zero"), (3, "fsdp")]),
        ("two terms in bf16", [(2, "zero"), (3, "fsdp"), (4, "ddp")]),
        ("a gradient scaler", [(4, "fsdp"), (1, "fsdp"), (2, "fsdp")]),
        ("a LightningModule", [(2, "fsdp"), (6, "ddp"), (3, "zero")]),
    ],
)
def test_so_it_is_for_each_model_and_each_count(name, hardware):
    check_property(name, hardware, [2, 4])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_fastest_sum_gives_other_bits_on_three_processes_and_nearly_the_same_weights(strategy):
    chosen = stack(trainer={"gradient_clip_val": 0.1}, optimizer={"_target_": "torch.optim.SGD", "lr": 0.5})
    found = load(train_on(3, chosen, strategy=strategy, gradient_sum="fastest").path)["state_dict"]
    with chdir(tempfile.mkdtemp(dir=".")):
        expected = load(train(chosen).path)["state_dict"]
    assert bits(found) != bits(expected)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.slow
def test_the_property_fails_with_the_fastest_sum():
    with pytest.raises(AssertionError, match="differ"):
        check_property("masked, clipped and averaged", [(3, "ddp")], [], gradient_sum="fastest")


def test_three_sharded_processes_have_the_bits_of_a_plain_loop():
    """Its labels are all there, so that each micro-batch has the same weight."""
    data = {"_target_": "towers.Sentences", "masked": False}
    chosen = tower({"norm": "batch"}, data=data, trainer={"gradient_clip_val": 0.1}, validation=None)
    chosen = config(chosen, loader={"batch_size": 12, "shuffle": False}, stages=[{"name": "a", "steps": 2}])
    reseed(0)
    model, sentences = towers.Tower(norm="batch"), towers.Sentences(masked=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(2):
        optimizer.zero_grad()
        for micro in range(6):
            tokens, labels = sentences[12 * step + 2 * micro : 12 * step + 2 * micro + 2]
            reseed(derive_seed(0, "step", step, micro))
            (functional.cross_entropy(model(tokens), labels) / 6).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    found = load(train_on(3, chosen, strategy="fsdp").path)
    assert bits(found["state_dict"]) == bits({f"model.{key}": value for key, value in model.state_dict().items()})
    assert bits(found["optimizer_states"][0]["state"]) == bits(optimizer.state_dict()["state"])
    assert NOT_BIT_IDENTICAL not in forks.LOG.read_text()


@pytest.mark.slow
def test_count_and_strategy_may_change_between_stages():
    stages = [
        {"name": "a", "steps": 2},
        {"name": "b", "steps": 2, "optimizer": {"lr": 0.02}, "frozen": ["layers.0.*"]},
        {"name": "c", "steps": 1, "frozen": None, "zero": {"keys": "layers.1.bias"}},
        {"name": "d", "steps": 1, "average": ["b", "c"]},
    ]
    chosen = stack(stages=stages, ema={"decay": 0.5})
    for count, (processes, strategy) in enumerate([(2, "zero"), (3, "fsdp"), (2, "fsdp"), (3, "fsdp")], 1):
        folder = train_on(processes, config(chosen, stages=stages[:count]), strategy=strategy)
    assert_same(result(folder.path), uninterrupted(chosen))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "strategy"),
    [
        (tower({"sparse": True}, optimizer={"_target_": "torch.optim.SGD", "lr": 0.1}), "ddp"),
        (stack(optimizer={"_target_": "torch.optim.AdamW", "fused": True}), "zero"),
        (stack("masks a gradient"), "fsdp"),
        (stack("exits early"), "fsdp"),
        (stack("drops layers", trainer={"shard": []}), "fsdp"),
        (tower({"norm": "batch"}, trainer={"recompute": "blocks.*", "shard": ["blocks.*", "blocks.*.up"]}), "fsdp"),
    ],
    ids=["sparse", "fused", "hook", "early exit", "dropped layers", "recomputed"],
)
def test_so_it_is_with_less_usual_models(chosen, strategy):
    chosen = config(chosen, stages=[{"name": "a", "steps": 2}])
    assert_same(result(train_on(2, chosen, strategy=strategy).path), uninterrupted(chosen))


@pytest.mark.slow
def test_a_stage_that_has_begun_keeps_its_sum_unless_the_config_names_one():
    chosen = stack(stages=[{"name": "a", "steps": 6}])
    path = stop_at(chosen, 1).checkpoint_at(1)
    checkpoint = load_checkpoint(path)
    del checkpoint["stagewise"]["gradient_sum"]  # as a release that knew only DDP's wrote it
    checkpoint["stagewise"]["conditions"]["processes"] = 3
    save_checkpoint(checkpoint, path)
    Path("trouble").write_text("on_train_batch_start 2 SIGTERM")
    folder = train_on(3, chosen)
    assert load_checkpoint(folder.checkpoint_at(folder.record().step))["stagewise"]["gradient_sum"] == "fastest"
    assert "Since the checkpoint" not in forks.LOG.read_text()
    assert "set trainer.gradient_sum: ordered" in forks.LOG.read_text()
    assert load(train_on(3, chosen, gradient_sum="ordered").path)["stagewise"]["gradient_sum"] == "ordered"
    assert "gradient_sum was fastest and is ordered" in forks.LOG.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "strategy", "reason"),
    [
        (stack(loader={"micro_batch_size": None}), "ddp", "without loader.micro_batch_size"),
        (stack(optimizer={"_target_": "torch.optim.AdamW", "fused": True}), "fsdp", "a fused AdamW"),
    ],
    ids=["no micro-batch size", "fused"],
)
def test_a_stage_says_why_it_cannot_keep_the_promise(chosen, strategy, reason):
    assert train_on(2, config(chosen, stages=[{"name": "a", "steps": 1}]), strategy=strategy).record().state == "done"
    assert f"{NOT_BIT_IDENTICAL}: {reason}" in forks.LOG.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "strategy", "reason"),
    [
        (stack("SyncBatchNorm"), "ddp", "SyncBatchNorm"),
        (stack("counts"), "ddp", ".calls"),
        (stack("spectral norm"), "fsdp", "_SpectralNorm._u"),
    ],
    ids=["SyncBatchNorm", "attribute", "buffer"],
)
def test_a_result_records_that_it_depends_on_the_number_of_processes(chosen, strategy, reason):
    folder = train_on(2, config(chosen, stages=[{"name": "a", "steps": 1}]), strategy=strategy)
    division = folder.made_from.spans[-1].division
    assert (folder.record().state, division.processes) == ("done", 2)
    assert reason in division.reason


def test_another_number_of_threads_is_named(caplog):
    stop_at(stack(), 1)
    torch.set_num_threads(2)
    try:
        train(stack())
    finally:
        torch.set_num_threads(1)
    assert "Since the checkpoint, threads was 1 and is 2" in caplog.text


def validated():
    return [tuple(map(int, line.split())) for line in Path("validated").read_text().splitlines()]


@pytest.mark.slow
def test_each_batch_of_a_users_validation_runs_once():
    chosen = learner(stages=[{"name": "a", "steps": 2}])
    folder = train_on(3, chosen)
    assert sorted(validated()) == [(2, batch, batch % 3) for batch in range(5)]
    assert_same(result(folder.path), uninterrupted(chosen))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keeps", "obstacle"),
    [
        ("late", "its batches change Learner.kept"),
        ("globally", "its batches change towers.KEPT"),
        ("running", "the metric MeanMetric depends on the batches before"),
    ],
)
def test_a_validation_that_collects_by_hand_sees_every_sample_once(keeps, obstacle):
    chosen = learner(
        {"keeps": keeps}, stages=[{"name": "a", "steps": 2}], validation={"every_steps": 1, "batch_size": 3}
    )
    assert_same(result(train_on(2, chosen).path), uninterrupted(chosen))
    assert forks.LOG.read_text().count(obstacle) == 1


@pytest.mark.slow
def test_a_stream_is_validated_in_shares_too():
    chosen = config(data={"_target_": "toys.Stream"}, callbacks=None, stages=[{"name": "a", "steps": 2}])
    chosen = config(chosen, loader={"micro_batch_size": 2}, validation={"every_steps": 1, "batch_size": 4})
    assert_same(result(train_on(2, chosen, strategy="fsdp").path), uninterrupted(chosen))


@pytest.mark.slow
def test_many_ranks_exchange_through_the_first_with_the_same_bits():
    chosen = config(TOWERS["masked, clipped and averaged"], stages=[{"name": "a", "steps": 2}])
    assert_same(result(train_on(12, chosen, strategy="zero").path), uninterrupted(chosen))
