"""Builds graphopt in this folder, and tries its CUDA target on this machine's GPU.

It needs PyTorch 2.11 or later with CUDA, transformers, nvcc, g++, CMake and ninja, and no network.
Each command adds to its file in results/ as it goes.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
SOURCE, BUILD, RESULTS = FOLDER / "source", FOLDER / "build", FOLDER / "results"
COMMANDS = {
    "build": "builds graphopt, and the runtime for this GPU",
    "check": "compares with eager on the GPU",
    "sanitize": "runs generated kernels under compute-sanitizer",
    "bench": "times f32 and bf16 steps beside eager and Inductor",
}


def environment():
    folders = [SOURCE / name for name in ("python", ".", "benchmarks", "tests/python")]
    programs = [BUILD / "bin", Path(sys.executable).parent, os.environ.get("PATH", os.defpath)]
    return os.environ | {
        "PATH": ":".join(map(str, programs)),
        "PYTHONPATH": ":".join(map(str, [*folders, BUILD / "python"])),
        "PYTHONUNBUFFERED": "1",
        "GRAPHOPT_CACHE_DIR": str(FOLDER / "cache/graphopt"),
        "TORCHINDUCTOR_CACHE_DIR": str(FOLDER / "cache/inductor"),
        "HF_HUB_OFFLINE": "1",
    }


def steps_of(command, arguments):
    def script(name, *more):
        return [sys.executable, SOURCE / "tests/cuda" / name, *more]

    if command == "build":
        configure = ["cmake", "-S", SOURCE, "-B", BUILD, "-G", "Ninja", "--log-level=WARNING"]
        configure += [f"-DCMAKE_PREFIX_PATH={FOLDER / 'packages'}", "-DGRAPHOPT_BUILD_PYTHON=ON"]
        configure += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_CXX_FLAGS_RELEASE=-O1"]
        return [configure, ["ninja", "-C", BUILD, "--quiet"], script("warm_up.py")]
    if command == "bench":
        return [script("bench.py", *arguments)]
    return [script("on_gpu.py", command, FOLDER / "cache/cases", *arguments)]


def run(command, arguments):
    start = time.monotonic()
    with (RESULTS / f"{command}.txt").open("a", buffering=1) as log:

        def say(line):
            log.write(line)
            print(line, end="", flush=True)

        for step in steps_of(command, arguments):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
            with subprocess.Popen(step, env=environment(), **pipes) as process:
                for line in process.stdout:
                    say(line)
            if process.returncode != 0:
                break
        outcome = "passed" if process.returncode == 0 else "FAILED"
        say(f"{command} {outcome} in {time.monotonic() - start:.0f} s\n\n")
    return process.returncode == 0


def main():
    listing = "\n".join(f"  {name:10}{text}" for name, text in COMMANDS.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", nargs="?", choices=COMMANDS, help="by default, all in order")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="a pattern for cases' names")
    options = parser.parse_args()
    RESULTS.mkdir(exist_ok=True)
    if options.command:
        if options.command != "build" and not (BUILD / "bin/graphopt").exists():
            sys.exit("error: graphopt is not built yet; run: python trial.py build")
        return not run(options.command, options.arguments)
    # A list, so that a command that fails does not keep the later ones from running.
    return not (run("build", []) and all([run(name, []) for name in [*COMMANDS][1:]]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
