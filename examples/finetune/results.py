"""What a run measures, and its plot."""

import json
import statistics
from dataclasses import asdict, dataclass, field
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
    held_out_losses: list[tuple[int, float]] = field(default_factory=list)
    """Each with the number of steps that came before it."""

    def summary(self) -> str:
        count = min(max(len(self.losses) // 10, 1), 20)
        first, last = (statistics.fmean(own) for own in (self.losses[:count], self.losses[-count:]))
        text = f"loss {first:.3f} to {last:.3f}"
        if held_out := self.held_out_losses:
            text += f", held-out loss {held_out[0][1]:.3f} to {held_out[-1][1]:.3f}"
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
    # The stock curves are wide and underneath, so that both runs show where they agree.
    styles = {"onepass": ("#0b5fa5", "#b3202c", 1.2, 3), "stock": ("#f2b56b", "#9fd3a5", 4, 2)}
    for name, result in results.items():
        color, held_out_color, width, order = styles[name]
        steps, label = range(1, len(result.losses) + 1), f"{name}, training"
        axes.plot(steps, result.losses, color=color, linewidth=width, zorder=order, label=label)
        if result.held_out_losses:
            axes.plot(
                *zip(*result.held_out_losses, strict=True),
                "o-",
                color=held_out_color,
                linewidth=width + 1,
                markersize=width + 5,
                zorder=order + 2,
                label=f"{name}, held out",
            )
    axes.set(xlabel="step", ylabel="loss")
    axes.set_title("\n".join(f"{name}: {own.summary()}" for name, own in results.items()), size=10)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=4)
    figure.savefig(folder / "losses.png", dpi=130)
