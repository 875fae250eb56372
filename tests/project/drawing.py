"""Data that draws from generators of its own, and a model that writes down what it gets."""

import copy
import os
import random
import time
from pathlib import Path

import lightning
import numpy as np
import torch
from torch.utils import data

KINDS = {
    "numpy": np.random.default_rng,
    "legacy": np.random.RandomState,
    "python": random.Random,
    "torch": lambda seed: torch.Generator() if seed is None else torch.Generator().manual_seed(seed),
    "clock": lambda seed: random.Random(time.time_ns()),
}
GLOBAL = np.random.default_rng(0)
NO_EVALUATION = {"splits": {"validation": None, "test": None}}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=generator)
    return torch.tensor(generator.random(), dtype=torch.float64)


def note(folder, step, batch):
    Path(folder).mkdir(exist_ok=True)
    with Path(folder, f"{step:04}").open("a") as file:
        print(*batch.tolist(), file=file)


def noted(folder="trained"):
    """Each step's samples, in order of size. A micro-batch that a resume has repeated exactly counts once."""
    steps = [set(file.read_text().splitlines()) for file in sorted(Path(folder).iterdir())]
    return [sorted(float(word) for line in lines for word in line.split()) for lines in steps]


class Witness(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        batch = batch["value"] if isinstance(batch, dict) else batch
        note("trained", self.global_step, batch)
        return (self.weight - batch.double().mean()) ** 2

    def validation_step(self, batch, batch_idx):
        note("validated", self.global_step, batch)
        self.log("mean", batch.double().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class Noisy(Witness):
    """Draws from the same global as the data."""

    def on_train_batch_end(self, *_):
        self.weight.data += draw(GLOBAL)


class Noise:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, _=None):
        return draw(self.generator)


class Draws(data.Dataset):
    """Each sample is one draw."""

    def __init__(self, kind="numpy", seed=0):
        self.transforms = [Noise(KINDS[kind](seed))]

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.transforms[0]()


class FromGlobal(Draws):
    def __getitem__(self, index):
        return draw(GLOBAL)


class Fresh(Draws):
    def __getitem__(self, index):
        return draw(np.random.default_rng() if index % 2 else random.Random())


class Seeded(data.Dataset):
    """Makes or seeds its generator later than in the constructor."""

    def __init__(self, when, seed=0):
        self.when, self.seed = when, seed
        self.generator = torch.Generator() if when == "each epoch" else None

    def __len__(self):
        return 64

    def set_epoch(self, epoch):
        if self.when == "each epoch":
            self.generator.manual_seed(self.seed + epoch)

    def __getitem__(self, index):
        if self.generator is None:
            self.generator = np.random.default_rng(self.seed)
        return draw(self.generator)


def seed_worker(worker_id):
    dataset = data.get_worker_info().dataset
    dataset.generator = np.random.default_rng(dataset.seed + worker_id)


def seeded_in_worker(seed=0):
    return data.DataLoader(Seeded("in a worker", seed), 8, worker_init_fn=seed_worker)


def drawn_in_collate(streams, seed=0):
    generator = random.Random(seed)
    samples = Stream() if streams else range(64)
    return data.DataLoader(samples, 8, collate_fn=lambda batch: torch.stack([draw(generator) for _ in batch]))


class Stream(data.IterableDataset):
    def __init__(self, kind="numpy", seed=0, count=64):
        self.generator, self.count = KINDS[kind](seed), count

    def __iter__(self):
        return (draw(self.generator) for _ in range(self.count))

    def shard(self, num_shards, index):
        shard = copy.copy(self)
        shard.count //= num_shards
        return shard


class StreamFromGlobal(Stream):
    def __iter__(self):
        return (draw(GLOBAL) for _ in range(self.count))


class StreamFromTorch(Stream):
    def __iter__(self):
        return (torch.rand((), dtype=torch.float64) for _ in range(self.count))


class StreamWithPosition(Stream):
    """Its state leaves out its generator."""

    position = 0

    def __iter__(self):
        while self.position < self.count:
            self.position += 1
            yield draw(self.generator)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Precomputed(data.Dataset):
    def __init__(self, split):
        self.values = torch.from_numpy(np.random.default_rng().random(64))

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.values[index]


class Shuffler:
    """A sampler that keeps something between epochs, or takes its seed from the process."""

    def __init__(self, how, seed):
        self.how, self.generator, self.epoch, self.indices = how, np.random.default_rng(seed), 0, list(range(64))

    def __iter__(self):
        if self.how == "in place":
            random.shuffle(self.indices)
            return iter(self.indices)
        if self.how == "generator":
            return iter(self.generator.permutation(64).tolist())
        self.epoch += 1
        return iter(random.Random(self.epoch if self.how == "counting" else os.getpid()).sample(range(64), 64))


def sampled(how, seed=0):
    return data.DataLoader(range(64), 8, sampler=Shuffler(how, seed))


class Shuffled(data.IterableDataset):
    """The numbers below 64, in an order that the seed of that name decides."""

    def __init__(self, seed, from_epoch=0):
        self.seed, self.from_epoch, self.epoch = seed, from_epoch, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        seeds = {"process": os.getpid(), "seconds": int(time.time()), "global": random.random(), "none": None}
        generator = random.Random(seeds[self.seed] if self.epoch >= self.from_epoch else 0)
        return iter(generator.sample(range(64), 64))


class SavesItsSeed(data.IterableDataset):
    def __init__(self):
        self.state = {"seed": None, "position": 0}

    def __iter__(self):
        self.state["seed"] = self.state["seed"] or time.time_ns()
        for number in random.Random(self.state["seed"]).sample(range(64), 64)[self.state["position"] :]:
            self.state["position"] += 1
            yield number
        self.state = {"seed": None, "position": 0}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class Counting(Draws):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return self.loads


class FromSystem(Draws):
    def __getitem__(self, index):
        return draw(random.SystemRandom())


def write_tars():
    import webdataset

    for shard in range(4):
        with webdataset.TarWriter(f"part-{shard}.tar") as tar:
            for number in range(16 * shard, 16 * shard + 16):
                tar.write({"__key__": str(number), "cls": number})


def tars(resampled=False):
    import webdataset

    stream = webdataset.WebDataset("part-{0..3}.tar", shardshuffle=0 if resampled else 4, resampled=resampled)
    stream = stream.shuffle(32).decode().map(lambda sample: sample["cls"])
    return stream.with_epoch(64) if resampled else stream


def hugging_face(streams):
    import datasets

    table, noise = datasets.Dataset.from_dict({"value": [0.0] * 64}), Noise(np.random.default_rng(0))
    if streams:
        return table.to_iterable_dataset(4).shuffle(buffer_size=8).map(lambda row: {"value": float(noise())})
    return table.with_transform(lambda rows: {"value": [noise() for _ in rows["value"]]})
