"""Times each operator beside its floor and the installed peers, and checks what it times."""

import argparse
import dataclasses
import json
import re
import sys
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import distillation, host_time, linear_loss, training_step
from benchmarks.cases import all_cases
from benchmarks.harness import OURS, as_table, copy_bandwidth, measure
from onepass._native import _C


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() and _C.has_cuda_kernels() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--work", type=re.compile, default="", help="only work that matches this")
    parser.add_argument("--peers", type=re.compile, default="", help="only peers that match this")
    parser.add_argument("--scene", type=Path, help="a COLMAP scene, to time a whole splatting step")
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the files")
    args = parser.parse_args()

    device = torch.device(args.device)
    runs = [
        (case, contender)
        for case in all_cases(device)
        for contender in case.contenders
        if args.work.search(case.name) and (contender == OURS or args.peers.search(contender))
    ]
    host_work = [
        name for name in host_time.WORK if device.type == "cuda" and args.work.search(name)
    ]
    shapes = [
        shape
        for shape in linear_loss.SHAPES
        if device.type == "cuda" and args.work.search(linear_loss.name_of(shape))
    ]
    is_compared = device.type == "cuda" and args.work.search(linear_loss.ACCURACY)
    distils = device.type == "cuda" and args.work.search(distillation.NAME)
    trains = (
        device.type == "cuda"
        and training_step.IS_AVAILABLE
        and args.work.search(training_step.NAME)
    )
    if not (runs or host_work or shapes or is_compared or distils or trains or args.scene):
        parser.error(f"no work matches '{args.work.pattern}'")
    args.output.mkdir(parents=True, exist_ok=True)

    # Before the profiler has run, which slows every later launch.
    host_timings = [timing for name in host_work for timing in host_time.WORK[name](device)]
    heads = [row for shape in shapes for row in linear_loss.measure(shape, device, args.peers)]
    heads += distillation.measure(device, args.peers) if distils else []
    accuracy = list(linear_loss.measure_accuracy(device, args.peers)) if is_compared else []
    steps = training_step.measure(device, args.peers) if trains else []
    splatting = []
    if args.scene:
        from benchmarks import splatting_step  # which needs gsplat

        splatting = splatting_step.measure_halfway(args.scene)
    bandwidth = copy_bandwidth(device)
    measurements = [measure(*run, device, bandwidth) for run in tqdm(runs, disable=None)]

    cpu = f"{torch.get_num_threads()} CPU threads, {_C.cpu_isa()}"
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else cpu
    heading = f"{hardware}; torch {torch.__version__}; copies at {bandwidth / 1e9:,.0f} GB/s"
    table = f"{heading}\n\n{as_table(measurements)}\n"
    if host_timings:
        table += f"\n{host_time.as_table(host_timings)}\n"
    if heads:
        table += f"\n{linear_loss.as_table(heads)}\n"
    if accuracy:
        table += f"\n{linear_loss.accuracy_table(accuracy)}\n"
    if steps:
        table += f"\n{training_step.as_table(steps)}\n"
    if splatting:
        table += f"\n{splatting_step.as_table(splatting)}\n"
    record = {
        "hardware": hardware,
        "torch": torch.__version__,
        "copy_bytes_per_second": bandwidth,
        "measurements": [dataclasses.asdict(row) for row in measurements],
        "host_timings": [dataclasses.asdict(row) for row in host_timings],
        "linear_loss": [dataclasses.asdict(row) for row in heads],
        "training_step": [dataclasses.asdict(row) for row in steps],
        "splatting_step": [dataclasses.asdict(row) for row in splatting],
        "linear_loss_accuracy": [dataclasses.asdict(row) for row in accuracy],
    }
    stem = args.output / f"benchmarks-{device.type}"
    stem.with_suffix(".md").write_text(table, encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    print(f"{table}\nWritten to {stem}.md and .json")
    ours = [row.is_right for row in measurements if row.contender == OURS]
    # The gradients have come through all the layers in bfloat16.
    ours += [row.error < 2e-2 for row in steps if row.contender.startswith(OURS)]
    if not all(ours + [row.error < 4e-3 for row in heads if row.contender.startswith(OURS)]):
        sys.exit("onepass gave a wrong result")


if __name__ == "__main__":
    main()
