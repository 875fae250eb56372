"""Data gives each sample once, on several processes and through a resume, or is refused."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import drawing
from drawing import NO_EVALUATION, noted
from harness import OWN, command, config, elsewhere, stop_at, train, train_on
from stagewise import StagewiseError
from stagewise.data.loading.repeatability import are_alike, sketch_of

ALL = list(range(64))


def reading(name, **arguments):
    return config(
        OWN,
        model="drawing.Witness",
        data={"_target_": f"drawing.{name}", **NO_EVALUATION, **arguments},
        callbacks=["toys.Saboteur"],
        loader={"batch_size": 16, "micro_batch_size": 8},
        stages=[{"name": "a", "epochs": 2}],
    )


def by_epoch():
    return [sorted(itertools.chain(*noted()[start : start + 4])) for start in (0, 4)]


@pytest.mark.slow
@pytest.mark.parametrize("resampled", [False, True])
def test_a_webdataset_that_shuffles_without_a_seed(resampled):
    pytest.importorskip("webdataset")
    settings = reading("tars", resampled=resampled)
    drawing.write_tars()
    stop_at(config(settings, loader={"workers": 1}), 2)
    train(settings)
    resumed = noted()
    assert resampled or by_epoch() == [ALL, ALL]
    assert resumed[:4] != resumed[4:]
    with elsewhere("two"):
        drawing.write_tars()
        train_on(2, settings)
        assert noted() == resumed


@pytest.mark.parametrize(
    ("settings", "finding"),
    [
        (reading("Shuffled", seed="process"), r"training stream \(Shuffled\).* each read"),
        (reading("Shuffled", seed="seconds"), r"training stream \(Shuffled\).* each read"),
        (reading("sampled", how="process"), "training sampler.* order"),
        (reading("Counting"), "sample comes out differently each time"),
        (reading("FromSystem"), "sample comes out differently each time"),
    ],
)
def test_data_that_does_not_repeat_itself_is_refused_before_the_first_step(settings, finding):
    with pytest.raises(StagewiseError, match=f"{finding}.*Draw from the global generators"):
        train(settings)
    assert not Path("trained").exists()


def test_data_that_cannot_repeat_itself_trains_once_it_is_kept_and_is_marked_as_inexact():
    with pytest.raises(StagewiseError, match="stagewise keep a"):
        train(settings := reading("Shuffled", seed="process"))
    command("keep", "a")
    assert train(settings).made_from.inexact
    assert by_epoch() == [ALL, ALL]


@pytest.mark.parametrize(
    "settings", [reading("Shuffled", seed="global"), reading("Shuffled", seed="none"), reading("SavesItsSeed")]
)
def test_a_stream_that_can_find_its_way_back_gives_each_sample_once(settings):
    stop_at(settings, 2)
    train(settings)
    assert by_epoch() == [ALL, ALL]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [reading("SavesItsSeed"), reading("Shuffled", seed="process", from_epoch=1)])
def test_a_stream_that_differs_between_processes_leaves_no_result(settings):
    folder = train_on(2, settings)
    assert "processes read different samples from the training stream" in folder.record().error
    assert not folder.checkpoint.exists()


@pytest.mark.slow
def test_an_evaluation_stream_that_differs_between_processes_is_refused():
    splits = {"validation": {"seed": "process"}, "test": None}
    settings = config(reading("Shuffled", seed="global", splits=splits), validation={"every_epochs": 1})
    assert "evaluation stream Shuffled" in train_on(2, settings).record().error


def test_samples_are_alike_up_to_rounding_and_folders():
    def sketch(image, label=3, path="/a/1.png"):
        return sketch_of({"image": image, "label": np.int64(label), "path": path})

    image, other = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert are_alike(sketch(image), sketch(image * (1 + 1e-6), path="/b/1.png"))
    for changed in (sketch(other), sketch(image.flip(-1)), sketch(image, 4), sketch(image, path="/a/2.png")):
        assert not are_alike(sketch(image), changed)
