import shutil
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import OWN, command, config, elsewhere, journal, launch, result, stop_at, train
from stagewise import StagewiseError
from stagewise.data.position import BatchLayout
from stagewise.data.shards import ShardLayout


def sharded(steps=9, stream="SeekableFiles", sizes=(12,) * 4, **loader):
    data = {"_target_": f"shards.{stream}", "sizes": list(sizes), "splits": {"validation": None, "test": None}}
    loader = {"stream_shards": 4, "micro_batch_size": 2, **loader}
    return config(OWN, model="shards.Witness", data=data, loader=loader, stages=[{"name": "a", "steps": steps}])


def samples_by_step():
    found = defaultdict(set)  # a resume repeats the steps that were run past the save
    for file in Path("steps").iterdir():
        for step, value in map(str.split, file.read_text().splitlines()):
            found[int(step)].add(float(value))
    return [sorted(found[step]) for step in sorted(found)]


def reads():
    """By process, the files that it has read from. A trial's child reads a single one, and is left out."""
    read = [{int(line) // 1000 for line in file.read_text().split()} for file in Path("reads").iterdir()]
    return [files for files in read if len(files) > 1]


def alone(settings):
    with elsewhere("alone"):
        return result(train(settings).path), samples_by_step()


def keep_short_shard(settings):
    with pytest.raises(StagewiseError, match="Shard . of the training stream has run out.*stagewise keep a"):
        train(settings)
    command("keep", "a")


def test_an_epoch_holds_each_sample_once_and_a_step_equally_many_of_each_shard():
    folder = train(sharded())
    steps = samples_by_step()
    expected = [[1000 * file + 2 * step + number for file in range(4) for number in (0, 1)] for step in range(6)]
    assert [[int(value) for value in step] for step in steps] == expected + expected[:3]
    assert steps[0] != steps[6]  # by their random fractions
    assert journal(folder.path, "epoch end")[0][-1] == 6


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["SeekableFiles", "Files"])
@pytest.mark.parametrize("shards", [4, 3])
def test_neither_restarts_nor_workers_change_a_bit(stream, shards):
    settings = sharded(stream=stream, sizes=(12, 9, 16, 12), stream_shards=shards)
    for folder in ("alone", ".") if shards == 4 else ():  # three take turns, and none leads by more than a step
        with elsewhere(folder):
            keep_short_shard(settings)
    expected, _ = alone(settings)
    for step, workers in ((2, 2), (5, 0), (7, 3)):
        settings["loader"]["workers"] = workers
        stop_at(settings, step)
    assert result(train(settings).path) == expected


def test_each_worker_reads_shards_of_its_own():
    train(sharded(workers=2))
    assert sorted(map(sorted, reads())) == [[0, 2], [1, 3]]


@pytest.mark.slow
def test_each_process_reads_its_share_and_their_number_may_change_at_a_restart():
    _, expected = alone(sharded())
    Path("trouble").write_text("on_train_batch_start 3 SIGTERM")
    launch({**sharded(), "resources": {"processes": 2}})
    assert sorted(map(sorted, reads())) == [[0, 2], [1, 3]]
    train(sharded(workers=2))
    assert samples_by_step() == expected


@pytest.mark.slow
def test_a_resume_reads_a_bounded_stretch_again():
    stop_at(settings := sharded(steps=60, sizes=(200,) * 4), 50)
    shutil.rmtree("reads")
    train(settings)
    counts = Counter(line for file in Path("reads").iterdir() for line in file.read_text().split())
    assert sum(count for number, count in counts.items() if int(number) % 1000 >= 32) <= (10 + 3) * 8
    assert not any(32 <= int(number) % 1000 < 2 * 50 for number in counts)  # a trial may read the first 32


@given(
    st.sampled_from([1, 2, 3, 4, 8]), st.integers(1, 4), st.integers(1, 3), st.sampled_from([1, 2, 3, 4, 8, 12, 16, 48])
)
def test_any_layout_gives_each_sample_one_place(processes, micro_batch_size, accumulation, shards):
    size = processes * micro_batch_size * accumulation
    layouts = [ShardLayout(BatchLayout(size, micro_batch_size, rank, processes), shards) for rank in range(processes)]
    places = [place for one in layouts for micro in one.batch.local_micro_batches for place in one.places(micro)]
    first = layouts[0]
    assert sorted(places) == [(lane, n) for lane in range(first.lanes) for n in range(first.samples_per_lane)]
    if shards % processes == 0:
        assert sorted(lane for one in layouts for lane in one.local_lanes()) == list(range(first.lanes))


def test_a_short_shard_stops_the_stage_until_it_is_kept():
    keep_short_shard(settings := sharded(sizes=(12, 4, 12, 12)))
    assert len(samples_by_step()) == 3  # its two steps, and one that it may lead by
    assert train(settings).made_from.inexact


@pytest.mark.slow
def test_shards_may_differ_by_one_percent_in_every_epoch():
    settings = sharded(steps=210, sizes=(404, 400), stream_shards=2, micro_batch_size=8)
    assert train(config(settings, callbacks=[])).record().state == "done"


def test_a_stream_that_cannot_be_divided_is_refused():
    with pytest.raises(StagewiseError, match="Stream cannot be divided. Give it a method shard"):
        train(config(data="toys.Stream", loader={"stream_shards": 2}))
