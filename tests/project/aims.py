"""Objectives: losses that call the model themselves."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional


def denoise(model, batch, noise=0.5):
    inputs, targets = batch
    logits = model(inputs + noise * torch.randn_like(inputs))
    return functional.cross_entropy(logits, targets)


class Calibrated(nn.Module):
    """Calls the model twice, and has a parameter of its own."""

    def __init__(self, weight=0.5, teacher=None):
        super().__init__()
        self.weight, self.teacher = weight, teacher
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, model, batch):
        inputs, targets = batch
        logits = model(inputs)
        gap = (model(-inputs) + (self.teacher or model)(inputs)).square().mean()
        return {
            "loss": functional.cross_entropy(logits / self.temperature, targets) + self.weight * gap,
            "gap": gap,
            "logits": logits,
        }


def over_positives(model, batch):
    inputs, targets = batch
    is_counted = targets > 0
    losses = functional.cross_entropy(model(inputs), targets, reduction="none") * is_counted
    return {"loss": losses.sum() / is_counted.sum().clamp(min=1), "loss_count": is_counted.sum()}


def without_loss(model, batch):
    return {"logits": model(batch[0])}


class TwoTowers(nn.Module):
    def __init__(self, dropout=0.0, norm=False):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(2, 6), nn.BatchNorm1d(6) if norm else nn.Identity(), nn.Dropout(dropout))
        self.right = nn.Linear(2, 6)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return {"left": self.left(inputs[:, :2]), "right": self.right(inputs[:, 2:]), "scale": self.scale.exp()}


class Contrastive(nn.Module):
    """Each sample's own pair is to score highest, among all those of another class."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, output, classes):
        scores = output["scale"] * output["left"] @ output["right"].T / self.temperature
        is_alike = (classes[:, None] == classes).fill_diagonal_(False)
        return functional.cross_entropy(
            scores.masked_fill(is_alike, -1e4), torch.arange(len(scores), device=scores.device)
        )


class Rescale(pl.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        module.model.scale.data += 1


def dice(logits, classes):
    """A ratio of sums over the batch."""
    shares, wanted = logits.softmax(1), functional.one_hot(classes, logits.shape[1])
    return 1 - (2 * (shares * wanted).sum(0) / (shares + wanted).sum(0)).mean()


def ranking(scores, values):
    gaps = scores[:, :1] - scores[:, 0]
    return functional.softplus(-gaps * (values[:, None] - values).sign()).mean()


def triplets(points, classes):
    """It is zero unless two samples have the same class."""
    distances, is_alike = torch.cdist(points, points), classes[:, None] == classes
    counts = is_alike.clone().fill_diagonal_(False)[:, :, None] & ~is_alike[:, None]
    return ((distances[:, :, None] - distances[:, None] + 1).relu() * counts).sum() / counts.sum().clamp(min=1)


def summed(logits, classes):
    return -0.1 * logits.log_softmax(1).gather(1, classes[:, None]).sum()


def by_name(points, names):
    return triplets(points, torch.tensor([int(name[-1]) for name in names]))


def focal(logits, classes):
    losses = functional.cross_entropy(logits, classes, reduction="none")
    return ((1 - (-losses).exp()).square() * losses).mean()


def of_probabilities(logits, classes):
    return functional.binary_cross_entropy(logits.sigmoid()[:, :1].squeeze(), (classes > 0).float())


def jittered(logits, classes):
    return functional.cross_entropy(logits + torch.randn_like(logits), classes)


def matching(points, positions):
    return functional.cross_entropy(points[:, :2] @ points[:, 1:].T, positions)


def of_two_views(points, _):
    first, second = points.chunk(2)
    return functional.cross_entropy(first @ second.T, torch.arange(len(first)))


def gathering(points, classes):
    return triplets(points, classes) * (torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1)


def two_views(batch):
    return torch.cat([batch[0], batch[0] + 0.1 * torch.randn_like(batch[0])]), batch[1]


def numbering(samples):
    return torch.stack([inputs for inputs, _ in samples]), torch.arange(len(samples))


def linear(zeroed=False, lazy=False):
    layer = nn.LazyLinear(3) if lazy else nn.Linear(4, 3)
    for weight in layer.parameters() if zeroed else ():
        nn.init.zeros_(weight)
    return layer


def labelled(classes=3, named=False, run=1):
    inputs = torch.randn(48, 4, generator=torch.Generator().manual_seed(1))
    return [(row, f"class {at % classes}" if named else at // run % classes) for at, row in enumerate(inputs)]


def hardest(points, classes):
    """It fails on a batch of one class."""
    distances, is_alike = torch.cdist(points, points), classes[:, None] == classes
    gaps = [row[alike].max() - row[~alike].min() for row, alike in zip(distances, is_alike, strict=True)]
    return (torch.stack(gaps) + 1).relu().mean()


def cox(risks, classes):
    """Only class 2 has an event."""
    terms = risks[:, 0] - risks[:, 0].logcumsumexp(0)
    return -(terms * (classes == 2)).sum() / (classes == 2).sum().clamp(min=1)


class Decorrelating(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3, affine=False)

    def forward(self, points, _):
        return (self.norm(points).T @ self.norm(points).roll(1, 1) / len(points)).square().sum()


class WithSum(nn.Linear):
    def forward(self, inputs):
        points = super().forward(inputs)
        return {"points": points, "size": points.square().sum()}


def penalized(output, classes, of=focal):
    return of(output["points"], classes) + output["size"] / len(classes)


def penalized_dice(output, classes):
    return penalized(output, classes, dice)


class Similarities(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) @ super().forward(inputs.flip(1)).T


def diagonal(similarities, _):
    return functional.cross_entropy(similarities, torch.arange(len(similarities)))
