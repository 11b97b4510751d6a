"""Gathers one folder from which graphopt is built and tried on a GPU, without a network."""

import filecmp
import shutil
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = (
    *("CMakeLists.txt", "LICENSE", "cmake", "include", "src", "tools", "python"),
    *(
        "benchmarks",
        "conformance",
        "tests/cuda",
        "tests/python/architectures.py",
        "tests/python/c_abi.py",
    ),
)
# Each library is used through its headers alone. These are its CMake targets.
PACKAGES = {
    "CLI11": ["CLI11::CLI11"],
    "fmt": ["fmt::fmt", "fmt::fmt-header-only"],
    "nlohmann_json": ["nlohmann_json::nlohmann_json"],
}
TARGET = """add_library({target} INTERFACE IMPORTED)
target_include_directories({target} INTERFACE ${{CMAKE_CURRENT_LIST_DIR}}/../include)
"""


def copy(source, destination):
    """Leaves equal files alone, so that a build in the folder stays current."""
    if source.is_dir():
        wanted = {path.name for path in source.iterdir()} - {"__pycache__"}
        for stale in destination.glob("*"):
            if stale.name not in wanted:
                shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
        for name in wanted:
            copy(source / name, destination / name)
    elif not (destination.exists() and filecmp.cmp(source, destination, shallow=False)):
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, destination)


def add_packages(folder):
    headers, pips = Path(sys.prefix, "include"), Path(sysconfig.get_path("purelib"), "include")
    named = [headers / name for name in ("CLI", "fmt", "nlohmann", "xxhash.h")]
    for source in (*named, *pips.glob("cudnn_*")):
        copy(source, folder / "include" / source.name)
    for name, targets in PACKAGES.items():
        text = "".join(TARGET.format(target=target) for target in targets)
        if name == "fmt":
            text += "".join(
                f"target_compile_definitions({t} INTERFACE FMT_HEADER_ONLY)\n" for t in targets
            )
        (folder / name).mkdir(exist_ok=True)
        (folder / name / f"{name}Config.cmake").write_text(text)
        version = "set(PACKAGE_VERSION_COMPATIBLE TRUE)\n"
        (folder / name / f"{name}ConfigVersion.cmake").write_text(version)


def gather(folder):
    if folder.exists() and any(folder.iterdir()) and not (folder / "trial.py").exists():
        sys.exit(f"error: {folder} is neither empty nor an earlier trial's folder")
    copy(ROOT / "tests/cuda/trial.py", folder / "trial.py")
    for name in SOURCES:
        copy(ROOT / name, folder / "source" / name)
    add_packages(folder / "packages")
