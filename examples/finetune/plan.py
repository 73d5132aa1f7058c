"""Which examples are held out, and which each step takes."""

import math
import random
from array import array
from functools import lru_cache

from examples.finetune.settings import HELD_OUT_MOST, HELD_OUT_ONE_IN, InputError, Settings

_EVALUATIONS = 5


class Plan:
    """It follows from the settings and the number of examples, so resuming needs no more."""

    def __init__(self, count: int, settings: Settings, rank_count: int) -> None:
        self.step_size = settings.batch * settings.accumulate * rank_count
        self._seed = settings.seed
        held_out = settings.held_out
        if held_out is None:
            # A short trial should not spend its time on measuring.
            seen = min(count, settings.steps * self.step_size) if settings.steps else count
            held_out = min(seen // HELD_OUT_ONE_IN, HELD_OUT_MOST)
        if held_out >= count:
            raise InputError(f"--held-out is {held_out}, but there are only {count} examples.")
        aside = set(random.Random(f"{self._seed} held out").sample(range(count), held_out))
        self.held_out = sorted(aside)
        self._trained = array("q", (index for index in range(count) if index not in aside))
        self.steps = settings.steps or math.ceil(
            (settings.epochs or 1) * len(self._trained) / self.step_size
        )

    def chosen(self, step: int) -> list[int]:
        """The examples of a step, which counts from 0."""
        count, start = len(self._trained), step * self.step_size
        places = (divmod(position, count) for position in range(start, start + self.step_size))
        return [self._trained[_order(count, self._seed, epoch)[place]] for epoch, place in places]

    def evaluates_after(self, steps_done: int) -> bool:
        is_due = steps_done % math.ceil(self.steps / _EVALUATIONS) == 0 or steps_done == self.steps
        return is_due and bool(self.held_out)

    def summary(self) -> str:
        count, seen = len(self._trained), self.steps * self.step_size
        text = f"{_counted(self.steps, 'step')} of {_counted(self.step_size, 'example')} "
        ending = "s" if self.steps == 1 else ""
        if seen < count:
            text += f"see{ending} only {seen:,} of the {count:,} to train on. "
        else:
            text += f"make{ending} {seen / count:.2f} passes over the {count:,} to train on. "
        if self.held_out:
            return text + f"Held out: {len(self.held_out):,}."
        return text + "None is held out; --held-out sets how many are."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)
