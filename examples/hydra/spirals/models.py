"""A small network, and the Lightning module that trains it."""

import pytorch_lightning as pl
from torch import nn
from torchmetrics import Accuracy, MeanMetric


class Perceptron(nn.Sequential):
    def __init__(self, width, inner_width, classes, dropout):
        super().__init__(
            nn.Linear(2, width),
            nn.GELU(),
            nn.Linear(width, inner_width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(inner_width, classes),
        )


class Classifier(pl.LightningModule):
    def __init__(self, net, optimizer, classes):
        super().__init__()
        self.save_hyperparameters(logger=False, ignore=["net"])
        self.net = net
        self.criterion = nn.CrossEntropyLoss()
        self.train_loss = MeanMetric()
        self.val_accuracy = Accuracy("multiclass", num_classes=classes)
        self.test_accuracy = Accuracy("multiclass", num_classes=classes)

    def forward(self, points):
        return self.net(points)

    def training_step(self, batch, batch_idx):
        loss = self.criterion(self(batch[0]), batch[1])
        self.train_loss(loss)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.val_accuracy(self(batch[0]), batch[1])
        self.log("val/accuracy", self.val_accuracy)

    def test_step(self, batch, batch_idx):
        self.test_accuracy(self(batch[0]), batch[1])
        self.log("test/accuracy", self.test_accuracy)

    def configure_optimizers(self):
        return self.hparams.optimizer(params=self.trainer.model.parameters())
