"""Builds a wheel for each Python into dist/. Run it again to go on after an interruption."""

import os
import platform
import sys
from argparse import ArgumentParser

from scripts.wheels import archive, downloads, libraries, matrix


def main() -> None:
    parser = ArgumentParser(prog="make wheel ARGS=", description=__doc__)
    matrix.add_subset_options(parser)
    parser.add_argument(
        "--architectures",
        nargs="+",
        default=matrix.ARCHITECTURES,
        metavar="GPU",
        help=f"as in TORCH_CUDA_ARCH_LIST; by default {' '.join(matrix.ARCHITECTURES)}",
    )
    parser.add_argument(
        "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="compilers at a time"
    )
    args = parser.parse_args()
    plan = matrix.subset(parser, args.python, args.torch)
    if platform.machine() != "x86_64":
        sys.exit(f"Wheels are built on x86-64 alone, and this machine is {platform.machine()}.")

    downloads.install_compiler()
    downloads.install_tools()
    print("== The kernels")
    libraries.build_kernels(args.architectures, args.jobs)
    for python in plan:
        downloads.install_python(python)
    for series in args.torch:
        if pythons := [python for python in plan if series in plan[python]]:
            print(f"== The layer for torch {series}")
            libraries.build_layer(series, downloads.install_torch(series), pythons, args.jobs)

    wheels = {python: archive.pack(python, series) for python, series in plan.items()}
    for python, wheel in wheels.items():
        print(f"{wheel}: {wheel.stat().st_size / 1e6:.1f} MB, torch {' '.join(plan[python])}")


if __name__ == "__main__":
    main()
