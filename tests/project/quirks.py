"""Models whose forward pass changes them, as some of transformers' and PEFT's do."""

import torch

import stateful


class Projected(stateful.Net):
    """Shrinks a weight in each forward pass."""

    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place

    def forward(self, inputs):
        weight = self.net[0].weight
        weight.data = weight.data.mul_(0.9) if self.in_place else weight.data * 0.9
        return self.net(inputs)


class ScaledByFirstBatch(stateful.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.zeros(()))

    def forward(self, inputs):
        if not self.scale:
            self.scale.copy_(inputs.std())
        return self.net(inputs / self.scale)


class KeepsLateErrors(stateful.Net):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if self.global_step > 4:
            self.last_batch = batch_idx
