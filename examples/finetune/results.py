"""What a run measures, and its plot."""

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


@dataclass(frozen=True)
class Result:
    losses: list[float]
    tokens_per_second: float | None
    """The median over the steps since the last start, if there were any. So is the peak."""
    peak_bytes: int | None

    def summary(self) -> str:
        count = min(max(len(self.losses) // 10, 1), 20)
        first, last = (statistics.fmean(own) for own in (self.losses[:count], self.losses[-count:]))
        text = f"loss {first:.3f} to {last:.3f}"
        if self.tokens_per_second is not None and self.peak_bytes is not None:
            text += (
                f", {self.tokens_per_second:,.0f} tokens/s, peak {self.peak_bytes / 2**30:.2f} GiB"
            )
        return text


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: torch.device) -> int:
    """torch's allocations on a GPU, and the whole process's resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def has_results(folder: Path) -> bool:
    """Whether `write_results` made the folder's results.json."""
    try:
        record = json.loads((folder / "results.json").read_text(encoding="utf-8"))
        Result(**record["onepass"])
    except (OSError, ValueError, LookupError, TypeError):
        return False
    return True


def write_results(results: dict[str, Result], folder: Path) -> None:
    record = {name: asdict(result) for name, result in results.items()}
    (folder / "results.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    # The stock curve is wide and underneath, so that both show where they agree.
    styles = {"onepass": ("#0b5fa5", 1.2, 3), "stock": ("#f2b56b", 4, 2)}
    for name, result in results.items():
        color, width, order = styles[name]
        steps, label = range(1, len(result.losses) + 1), f"{name}: {result.summary()}"
        axes.plot(steps, result.losses, color=color, linewidth=width, zorder=order, label=label)
    axes.set(xlabel="step", ylabel="training loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center")
    figure.savefig(folder / "losses.png", dpi=130)
