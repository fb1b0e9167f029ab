"""Speed-ups, each applied to a model from outside: the model files have no fast path."""

from common.fast.ladder import LOSSY, RUNGS, accelerate, best_rungs, climb
from common.fast.model import FastDecoder

__all__ = ["LOSSY", "RUNGS", "FastDecoder", "accelerate", "best_rungs", "climb"]
