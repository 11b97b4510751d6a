"""The trial's `check` and `sanitize`. Without a GPU, they stop at the first call that needs one."""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import check
import gpu_checks
import machines
import models
import package_checks
import prepare
import workers

PROGRAMS = 40
# One of each schedule and of each routine of graphopt's own, by the tool that can fault it.
SANITIZED = {
    "memcheck": "unaligned|function (transposes|columns|scans|long rows|scatters|products|attention"
    "|convolutions|projected loss|layer norm of 768|odd products)( torch.(float32|bfloat16))?$",
    "racecheck": "skips the tiles"
    "|function (transposes|columns|softmax of 1000|projected loss torch.float32)$",
}


def built_case(folder, title, job):
    preparer = prepare.Preparer(folder, "native" if torch.cuda.is_available() else "sm_90")
    case = preparer.graph(title).with_suffix(".case")
    preparer.build(title, *job)
    return [case, *folder.glob(f"{case.stem}-symbolic.case")] if job[0] == "programs" else [case]


def check_library(folder, title, job):
    for case in built_case(folder, title, job):
        check.check_case(case, machines.Gpu())


def sanitize_library(folder, title, job, tool):
    (case,) = built_case(folder, title, job)
    script = "import check, machines, pathlib; "
    script += f"check.check_case(pathlib.Path({str(case)!r}), machines.Gpu())"
    command = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=1",
        "--report-api-errors=no",
    ]
    command += ["--kernel-name=kns=graphopt", "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    result = subprocess.run(
        [*command, sys.executable, "-c", script],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parent,
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[:2500]
    assert re.search(r"SUMMARY: 0 (errors|hazards)", result.stdout), result.stdout[-2500:]


def check_package(name):
    package_checks.run(name, machines.Gpu())


def check_jobs(folder):
    """The most telling come first."""
    pairs = [(name, precision) for precision in models.PRECISIONS[::-1] for name in models.MODELS]
    libraries = {t: job for t, job in prepare.all_jobs(PROGRAMS, 0).items() if job[0] != "workload"}
    if not torch.cuda.is_available():
        jobs = {f"trace of {' '.join(pair)}": ("traces", "check_model", pair) for pair in pairs}
        return jobs | {
            f"build of {t}": ("on_gpu", "built_case", (folder, t, job))
            for t, job in [*libraries.items()][:2]
        }
    jobs = {name: ("gpu_checks", "run", (name,)) for name in gpu_checks.CHECKS}
    jobs |= {name: ("on_gpu", "check_package", (name,)) for name in package_checks.CHECKS}
    jobs |= {f"model {' '.join(pair)}": ("gpu_checks", "check_model", pair) for pair in pairs}
    return jobs | {t: ("on_gpu", "check_library", (folder, t, job)) for t, job in libraries.items()}


def sanitize_jobs(folder):
    if not shutil.which("compute-sanitizer"):
        sys.exit("error: compute-sanitizer, which comes with the CUDA toolkit, is not on PATH")
    return {
        f"{tool} of {title}": ("on_gpu", "sanitize_library", (folder / tool, title, job, tool))
        for tool, pattern in SANITIZED.items()
        for title, job in prepare.all_jobs(0, 0).items()
        if re.search(pattern, title)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("check", "sanitize"))
    parser.add_argument("folder", type=Path, help="for the libraries")
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    for name in SANITIZED:
        (options.folder / name).mkdir(parents=True, exist_ok=True)
    jobs = (
        check_jobs(options.folder)
        if options.command == "check"
        else sanitize_jobs(options.folder)
        if has_gpu
        else {}
    )
    jobs = {title: job for title, job in jobs.items() if re.search(options.pattern, title)}
    failed = workers.run_all(jobs)
    place = machines.Gpu() if has_gpu else "no GPU"
    passed = len(jobs) - len(failed)
    print(f"{passed} of {len(jobs)} passed, with {place} and PyTorch {torch.__version__}")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
    if not has_gpu:
        sys.exit("stopped: all the rest needs a GPU, and PyTorch finds none")
    if not jobs:
        sys.exit(f"error: no name matches '{options.pattern}'")


if __name__ == "__main__":
    main()
