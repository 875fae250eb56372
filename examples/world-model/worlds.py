"""Walks through round rooms with panelled walls, seen in the first person. Each sample is a new world."""

import math
import random

import torch
from torch import Tensor
from torch.utils.data import Dataset

PANELS = 14
FIELD_OF_VIEW = math.radians(70)
TURN, STRIDE, WOBBLE = math.radians(45), 0.22, math.radians(3)
LEFT, RIGHT, FORWARD, BACK = range(4)
FIRST_WORLD = {"validation": 0, "test": 10**6, "training": 2 * 10**6}

Place = tuple[float, float, int]  # x, y, and the heading in turns


def render(poses: Tensor, colours: Tensor, edges: Tensor, size: int) -> Tensor:
    """Poses (world, frame, x y angle) to frames (world, frame, RGB, row, column), by casting a ray for each column."""
    x, y, angle = poses.unsqueeze(-1).unbind(2)
    offsets = torch.atan(torch.linspace(1, -1, 2 * size) * math.tan(FIELD_OF_VIEW / 2))
    across, along = (angle + offsets).cos(), (angle + offsets).sin()
    towards = x * across + y * along
    distance = (towards**2 + 1 - x**2 - y**2).sqrt() - towards
    around = torch.atan2(y + distance * along, x + distance * across) / math.tau % 1
    panel = torch.searchsorted(edges, around.flatten(1)).view_as(around) % PANELS
    wall = colours[torch.arange(len(poses))[:, None, None], panel].movedim(-1, 2).unsqueeze(3)
    rows = torch.linspace(1, -1, size)[:, None]
    half_height = (0.62 / (distance * offsets.cos()))[:, :, None, None]
    covered = ((half_height - rows.abs()) * size / 2 + 0.5).clamp(0, 1)
    sky, floor = (0.5 + 0.4 * colours[:, -2, None, :, None, None], 0.4 * colours[:, -1, None, :, None, None])
    return torch.lerp(torch.where(rows > 0, sky, floor), wall, covered).unflatten(-1, (size, 2)).mean(-1)


def moved(place: Place, action: int) -> Place:
    x, y, heading = place
    if action in (LEFT, RIGHT):
        return x, y, heading + (1 if action == LEFT else -1)
    stride = STRIDE if action == FORWARD else -STRIDE
    return round(x + stride * math.cos(heading * TURN), 6), round(y + stride * math.sin(heading * TURN), 6), heading


def distance(a: Place, b: Place) -> float:
    return math.dist(a[:2], b[:2]) / STRIDE / 3 + abs((a[2] - b[2] + 4) % 8 - 4)


class Walks(Dataset[dict[str, Tensor]]):
    """A frame to predict, the frames just before it, and the earlier ones whose poses are nearest to its own.

    For validation and the test, it is always a place that was seen before and has left the context.
    """

    def __init__(self, cfg, split: str) -> None:
        self.cfg, self.split = cfg, split
        self.size, self.context, self.memories = cfg.size, cfg.context, cfg.memories
        self.turns, self.walks, self.length = cfg.turns, cfg.walks, cfg.length

    def __len__(self) -> int:
        return self.cfg.worlds if self.split == "training" else self.cfg.held_out_worlds

    def _walk(self, chance: random.Random) -> tuple[list[Place], int]:
        places, action = [(0.0, 0.0, 0)], chance.choice((LEFT, RIGHT))
        for _ in range(self.length):
            allowed = [
                option
                for option in range(4 if self.walks else 2)
                if abs((new := moved(places[-1], option))[2]) <= self.turns and math.hypot(*new[:2]) < 0.5
            ]
            action = action if action in allowed and chance.random() < 0.6 else chance.choice(allowed)
            places.append(moved(places[-1], action))
        return places, action

    def _moment(self, index: int) -> tuple[list[list[float]], int, list[float]]:
        chance = random.Random(FIRST_WORLD[self.split] + index)
        while True:
            (*before, goal), action = self._walk(chance)
            recent = before[-self.context :]
            nearest = sorted(before[: -self.context], key=lambda place: distance(place, goal))[: self.memories]
            is_revisit = distance(nearest[0], goal) < 1e-3 < min(distance(place, goal) for place in recent)
            if is_revisit or (self.split == "training" and chance.random() < 0.3):
                break
        poses = [
            [x, y, heading * TURN + chance.uniform(-WOBBLE, WOBBLE)] for x, y, heading in (goal, *recent, *nearest)
        ]
        return poses, action, [chance.random() for _ in range(4 * PANELS + 6)]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Tensor]]:
        poses, actions, looks = map(torch.tensor, zip(*map(self._moment, indices), strict=True))
        edges = (torch.arange(PANELS) + 0.7 * looks[:, :PANELS]) / PANELS
        frames = render(poses, looks[:, PANELS:].unflatten(1, (-1, 3)), edges, self.size)
        return [{"frames": a, "poses": b, "action": c} for a, b, c in zip(frames, poses, actions, strict=True)]

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.__getitems__([index])[0]
