"""Prints how onepass was built and what it can run on, and checks its operators on each device."""

import argparse
import sys
from pathlib import Path

import torch

import onepass
from onepass import _build_info as build
from onepass._layers import REBUILD_ADVICE
from onepass._native import _C
from onepass._self_check import CHECKS
from onepass.isp import _bake_command

__all__: list[str] = []


def _installed_folder() -> Path:
    """It holds the libraries and headers. In an editable install the Python files are elsewhere."""
    return next(folder for folder in Path(_C.__file__).parents if folder.name == "onepass")


def _print_build() -> None:
    print(f"onepass {onepass.__version__}, in {_installed_folder()}")
    print(f"Built for torch {build.TORCH_VERSION}, running on {torch.__version__}")
    if build.CPU_ONLY_REASON:
        print(f"No CUDA kernels, because {build.CPU_ONLY_REASON}. {REBUILD_ADVICE}")
    else:
        architectures = build.CUDA_ARCHITECTURES.replace(";", ", ")
        print(f"CUDA kernels by nvcc {build.NVCC_VERSION}, for {architectures}")


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.get_num_threads()} threads, {_C.cpu_isa()}"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def _describe_head(gpu: int) -> str:
    if _C.has_fused_head(gpu):
        return "In bfloat16 the linear losses use the fused head."
    is_hopper = torch.cuda.get_device_capability(gpu)[0] == 9
    reason = build.NO_FUSED_HEAD_REASON if is_hopper else "it needs a Hopper GPU, such as the H100"
    return f"The linear losses run without the fused head, because {reason}."


def _passes(device: torch.device) -> bool:
    print(f"\n{device}: {_describe(device)}")
    if device.type == "cuda" and not build.CPU_ONLY_REASON:
        print(f"  {_describe_head(device.index)}")
    passes = True
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        try:
            with device:
                check()
        except (AssertionError, RuntimeError) as error:
            print(f"  FAILED  {name}: {error}")
            passes = False
        else:
            print(f"  ok      {name}")
    return passes


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m onepass", description=__doc__)
    parser.add_argument(
        "--cmake-prefix-path",
        action="store_true",
        help="only print the CMAKE_PREFIX_PATH for find_package(onepass)",
    )
    commands = parser.add_subparsers(dest="command", title="or else a command")
    summary = _bake_command.SUMMARY
    _bake_command.add_arguments(commands.add_parser("bake", help=summary, description=summary))
    args = parser.parse_args()
    if args.command == "bake":
        _bake_command.run(args)
        return
    if args.cmake_prefix_path:
        print(_installed_folder(), Path(torch.__file__).parent, sep=";")
        return
    _print_build()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    results = [_passes(device) for device in (torch.device("cpu"), *gpus)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    _main()
