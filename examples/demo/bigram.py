"""The baseline to beat: each byte predicted from the one before. Run: python -m examples.demo.bigram"""

from collections import Counter
from itertools import pairwise
from math import log

from examples.demo.text import split_text


def bigram_loss(split: str, smoothing: float) -> float:
    """In nats per byte, like the demo's loss."""
    training, text = split_text("training"), split_text(split)
    pairs, singles = Counter(pairwise(training)), Counter(training[:-1])
    losses = [-log((pairs[a, b] + smoothing) / (singles[a] + 256 * smoothing)) for a, b in pairwise(text)]
    return sum(losses) / len(losses)


def bigram_test_loss() -> float:
    smoothing = min((1, 0.3, 0.1, 0.03, 0.01, 0.003), key=lambda value: bigram_loss("validation", value))
    return bigram_loss("test", smoothing)


if __name__ == "__main__":
    print(f"For comparison, a bigram model's test loss is {bigram_test_loss():.4g}.")
