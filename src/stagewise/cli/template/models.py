"""An ordinary PyTorch model. It needs nothing from Stagewise."""

from torch import Tensor, nn


class ConvNet(nn.Module):
    def __init__(self, width: int = 16, classes: int = 3) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
        )
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        # The maximum over all positions lets one model take images of any size.
        logits: Tensor = self.head(self.features(images).amax(dim=(2, 3)))
        return logits
