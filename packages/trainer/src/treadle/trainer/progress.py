"""What the console shows."""

import collections
import datetime
import statistics
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from treadle.protocol import Metrics
from treadle.trainer.report import as_text

_SHOWN = {
    "critic/score/mean": "reward {:.3f}",
    "actor/loss": "loss {:.4f}",
    "reward_model/loss": "loss {:.4f}",
    "actor/accuracy": "pairs right {:.2f}",
    "reward_model/accuracy": "pairs right {:.2f}",
    "response_length/mean": "length {:.0f}",
}


class Display:
    """A line for each step and, in a terminal, a live bar below the lines."""

    def __init__(self, hide: Callable[[str], str] = str) -> None:
        """`hide` takes the secrets out of a message."""
        self._hide = hide
        # Messages quote files and rewards, whose text must not be read as markup.
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        live = self._console.is_terminal
        self._bar = Progress(
            *columns, console=self._console, transient=True, refresh_per_second=2, disable=not live
        )
        self._task = self._bar.add_task("starting", total=None)
        self._seconds: collections.deque[float] = collections.deque(maxlen=10)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, message: str, style: str | None = None) -> None:
        self._console.print(as_text(self._hide(message)), style=style)

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}", style="yellow")

    def step(self, step: int, total: int, metrics: Metrics) -> None:
        status = "training"
        if "timing_s/step" in metrics:
            self._seconds.append(metrics["timing_s/step"] + metrics.get("timing_s/testing", 0))
            status = (
                f"{datetime.timedelta(seconds=round(statistics.fmean(self._seconds) * (total - step)))} left"
            )
            # A policy gradient's loss says nothing of progress.
            shown = [name for name in _SHOWN if name != "actor/loss" or "actor/pg_loss" not in metrics]
            parts = [
                f"step {step:>{len(str(total))}}/{total}",
                *(_SHOWN[name].format(metrics[name]) for name in shown if name in metrics),
                f"{metrics.get('perf/response_tokens_per_s', metrics['perf/throughput']):,.0f} tokens/s",
                status,
            ]
            if failures := metrics.get("reward/failures"):
                parts.append(f"{failures:.0f} rewards failed")
            if metrics.get("training/responses") == 0:
                parts.append("nothing to train on")
            self.say("  ".join(parts))
        for name, value in metrics.items():
            if name.startswith("val-core/"):
                self.say(f"step {step}  {name} {value:.3f}", style="bold")
            elif name.endswith("/skipped_updates") and value:
                self.warn(
                    f"The {name.partition('/')[0]}'s gradient was not finite, so its update was skipped."
                )
        self._bar.update(self._task, completed=step, total=total, description=status)
