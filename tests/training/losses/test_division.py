"""However a batch is divided, its loss and its step are those of a hand-written loop over the whole of it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import labelled
import stagewise
from harness import config, evaluate, load, rows, train, train_on
from stagewise import StagewiseError
from stagewise.config.instantiate import build

COUNTS = [1, 0, 10, 10, 0, 0, 3, 7]
CLASS_WEIGHTS = torch.linspace(0.1, 3, 16)
ENTROPY = "torch.nn.CrossEntropyLoss"


def of_output(loss):
    return lambda model, tokens, labels: loss(model(tokens), labels)


def two_terms(model, tokens, labels):
    logits = model(tokens)
    return functional.cross_entropy(logits, labels["late"]) + 0.5 * functional.cross_entropy(logits, labels["early"])


def by_token(model, input_ids, labels):
    log_p = model(input_ids=input_ids).logits.log_softmax(-1)
    places = [(row, at) for row in range(len(labels)) for at in range(1, 12) if labels[row, at] >= 0]
    return -sum(log_p[row, at - 1, labels[row, at]] for row, at in places) / len(places)


def terms(late):
    early = {"loss": ENTROPY, "target": "early", "weight": 0.5}
    return {"loss": None, "losses": {"late": {"loss": late, "target": "late"}, "early": early}}


def own_loss(target, **arguments):
    return {"loss": None, "model": {"_target_": target, **arguments}}


# The sections, the form of a sample, and the loss of an undivided batch.
CASES = {
    "ignored labels": ({}, "pair", of_output(functional.cross_entropy)),
    "class weights": (
        {"loss": {"_target_": ENTROPY, "weight": {"_target_": "torch.tensor", "_args_": [CLASS_WEIGHTS.tolist()]}}},
        "pair",
        of_output(nn.CrossEntropyLoss(CLASS_WEIGHTS)),
    ),
    "smoothing": (
        {"loss": {"_target_": "torch.nn.functional.cross_entropy", "label_smoothing": 0.1}},
        "pair",
        of_output(nn.CrossEntropyLoss(label_smoothing=0.1)),
    ),
    "sum": (
        {"loss": {"_target_": ENTROPY, "reduction": "sum"}},
        "pair",
        of_output(nn.CrossEntropyLoss(reduction="sum")),
    ),
    "a function around PyTorch's": ({"loss": "labelled.wrapped"}, "pair", of_output(labelled.wrapped)),
    "a sum that is made a mean": ({"loss": "labelled.divided_in_place"}, "pair", of_output(labelled.divided_in_place)),
    "a loss with a count": ({"loss": "labelled.counted"}, "pair", of_output(functional.cross_entropy)),
    "two terms": (terms(ENTROPY), "two targets", two_terms),
    "two terms, one with a count": (terms("labelled.counted"), "two targets", two_terms),
    "a model's own loss": (own_loss("labelled.WithOwnLoss"), "mapping", lambda model, **batch: model(**batch)),
    "a model's own count": (
        own_loss("labelled.WithOwnLoss", states_count=True),
        "mapping",
        lambda model, **batch: model(**batch)["loss"],
    ),
    "Hugging Face": (own_loss("labelled.llama"), "mapping", by_token),
}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] if name == "Hugging Face" else []) for name in CASES]


def settings(name, **sections):
    own, form, _ = CASES[name]
    base = config(
        model={"_target_": "labelled.Tagger"},
        data={"_target_": "labelled.Sentences", "labelled": COUNTS, "form": form},
        loader={"shuffle": False},
        optimizer={"_target_": "torch.optim.SGD", "lr": 0.01 if name == "sum" else 0.1},
        stages=[{"name": "a", "steps": 2}],
    )
    return config(config(base, **own), **sections)


def by_hand(name):
    """The loss before each step and after the last, and the final weights."""
    chosen, loss_of = settings(name), CASES[name][2]
    torch.manual_seed(0)
    model, losses = build(chosen["model"]), []
    batch = torch.utils.data.default_collate(list(build(chosen["data"])))
    optimizer = build(chosen["optimizer"], model.parameters())
    for step in range(3):
        loss = loss_of(model, **batch) if isinstance(batch, dict) else loss_of(model, *batch)
        losses.append(loss.item())
        if step < 2:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return losses, dict(model.state_dict())


def assert_like_the_whole_batch(name, folder):
    losses, weights = by_hand(name)
    torch.testing.assert_close(stagewise.read_weights(folder.checkpoint), weights, atol=1e-6, rtol=0)
    assert [row["loss"] for row in rows(folder.path)] == pytest.approx(losses[:2], rel=1e-6)


@pytest.mark.parametrize("micro_batch_size", [8, 4, 2, 1])
@pytest.mark.parametrize("name", NAMES)
def test_a_step_and_an_evaluation_are_those_of_the_whole_batch(name, micro_batch_size):
    chosen = settings(name, loader={"micro_batch_size": micro_batch_size}, test={"batch_size": 3})
    assert_like_the_whole_batch(name, train(chosen))
    for split in ("validation", "test"):
        assert evaluate(chosen, split)["metrics"]["loss"] == pytest.approx(by_hand(name)[0][-1], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "micro_batch_size", "trainer"),
    [
        ("Hugging Face", 1, {"strategy": "fsdp", "gradient_sum": "fastest"}),
        ("class weights", 4, {"strategy": "zero", "gradient_sum": "fastest"}),
        ("ignored labels", 1, {"gradient_sum": "fastest"}),
        ("two terms, one with a count", 2, {"gradient_sum": "fastest"}),
        ("two terms, one with a count", 4, {"strategy": "fsdp"}),
    ],
)
def test_so_they_are_on_two_processes(name, micro_batch_size, trainer):
    sections = {"validation": {"every_steps": 2}, "trainer": trainer}
    folder = train_on(2, settings(name, loader={"micro_batch_size": micro_batch_size}, **sections))
    assert_like_the_whole_batch(name, folder)
    assert rows(folder.path)[-1]["val_loss"] == pytest.approx(by_hand(name)[0][-1], rel=1e-6)


@pytest.mark.slow
def test_so_they_are_in_a_compiled_model():
    name = "a model's own loss"
    assert_like_the_whole_batch(name, train(settings(name, loader={"micro_batch_size": 4}, trainer={"compile": True})))


def test_monitors_see_the_whole_batchs_training_loss():
    name = "ignored labels"
    chosen = settings(name, loader={"micro_batch_size": 2}, monitors="gadgets.after_five")
    validations = load(train(chosen).path)["stagewise"]["selection"]["validations"]
    assert [entry["training_loss"] for entry in validations] == pytest.approx(by_hand(name)[0][:2], rel=1e-6)


def test_a_step_without_any_label_stops_the_stage_as_an_undivided_one_does():
    data = {"_target_": "labelled.Sentences", "labelled": [0] * 8}
    with pytest.raises(StagewiseError, match="loss is not finite"):
        train(settings("ignored labels", data=data, loader={"micro_batch_size": 2}))


@pytest.mark.slow
def test_a_hugging_face_loss_of_several_terms_is_refused_where_the_labels_are_uneven():
    def experts(counts, micro_batch_size):
        data = {"_target_": "labelled.Sentences", "labelled": counts, "form": "mapping"}
        sections = {"data": data, "loader": {"micro_batch_size": micro_batch_size}, **own_loss("labelled.experts")}
        return settings("Hugging Face", **sections)

    for counts in ([1] * 4 + [10] * 4, [0] * 4 + [10] * 4):
        with pytest.raises(StagewiseError, match="differ in their count of labels, so this step cannot be divided"):
            train(experts(counts, 4))
    assert train(experts([1] * 4 + [10] * 4, 8)).checkpoint.exists()
    assert train(experts([1, 10] * 4, 4)).checkpoint.exists()


@pytest.mark.parametrize(
    "sections",
    [
        {"loss": "labelled.squared"},
        {"loss": None, "losses": {name: {"loss": "labelled.squared", "weight": 0.5} for name in "ab"}},
        {"loss": None, "model": "labelled.LevelWithOwnLoss"},
    ],
)
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_hand_written_mean_over_a_loaders_own_batches_counts_their_samples(sections, processes):
    data = {"_target_": "labelled.buckets", "splits": {"test": None}}
    optimizer = {"_target_": "torch.optim.SGD", "lr": 0.5}
    chosen = config(model="labelled.Level", data=data, loader={"batch_size": 2}, optimizer=optimizer)
    chosen = config(chosen, stages=[{"name": "a", "steps": 1}], **sections)
    folder = train(chosen) if processes == 1 else train_on(processes, chosen)
    assert stagewise.read_weights(folder.checkpoint)["level"].item() == pytest.approx(labelled.LEVELS.mean().item())
    assert evaluate(chosen)["metrics"]["loss"] == pytest.approx(labelled.LEVELS.var(correction=0).item())


def test_lbfgs_refuses_a_divided_batch():
    chosen = settings("ignored labels", optimizer={"_target_": "torch.optim.LBFGS", "max_iter": 2})
    with pytest.raises(StagewiseError, match="LBFGS computes .* cannot be divided. Remove loader.micro_batch_size"):
        train(config(chosen, loader={"micro_batch_size": 4}))
    assert train(chosen).record().state == "done"
