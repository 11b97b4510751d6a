"""Keeps the latest figures of each case, and writes them into the performance page."""

import json
import re
from pathlib import Path

import torch

import chart
import tables
from measure import Figures
from suites import SUITES

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/bench"
PAGE = ROOT / "docs/performance.md"
CHARTED = {"full-size": "fp32 training", "full-size-bf16": "bf16 training"}


def machine() -> str:
    """A virtual machine's CPU may have only a brand, so this gives its family and model too."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = cpu.get("model name", "an unnamed CPU")
    if "cpu family" in cpu:
        name += f" (family {cpu['cpu family']}, model {cpu['model']})"
    return f"{name}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"


def load(suite: str) -> dict[str, Figures]:
    """Figures that were measured elsewhere are dropped, so that no table mixes machines."""
    file = FOLDER / f"{suite}.json"
    return json.loads(file.read_text()).get(machine(), {}) if file.exists() else {}


def save(suite: str, case: str, figures: Figures) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    cases = load(suite) | {case: figures}
    (FOLDER / f"{suite}.json").write_text(json.dumps({machine(): cases}, indent=1))


def complete(name: str) -> dict[str, Figures] | None:
    """None unless every case was last measured with every system."""
    suite, saved = SUITES[name], load(name)
    if all(saved.get(case, {}).keys() == set(suite.columns) for case in suite.cases):
        return {case: saved[case] for case in suite.cases}
    return None


def split_at_table(name: str) -> tuple[str, str, str]:
    """The page before the table, the table, and the page after it."""
    pattern = rf"(.*<!-- {name} -->\n\n)(.*?)(\n\n<!-- end -->.*)"
    if not (parts := re.fullmatch(pattern, PAGE.read_text(), re.DOTALL)):
        raise SystemExit(f"error: {PAGE} needs a place for the table '{name}'")
    return parts[1], parts[2], parts[3]


def write_summary() -> None:
    """Gives each suite one row in the table of other CPUs, in the place of this machine's last."""
    before, table, after = split_at_table("other CPUs")
    rows = table.splitlines()
    for name, suite in SUITES.items():
        if results := complete(name):
            start = tables.row([machine(), name])
            rows = [row for row in rows if not row.startswith(start)]
            rows.append(tables.row([machine(), name, *tables.mean_and_range(suite, results)]))
    PAGE.write_text(before + "\n".join(rows) + after)


def write_page() -> None:
    found = {name: results for name in SUITES if (results := complete(name))}
    for name, results in found.items():
        before, _, after = split_at_table(name)
        PAGE.write_text(f"{before}{tables.table(SUITES[name], results)}\n\n{machine()}.{after}")
    panels = {
        label: {case: SUITES[name].ratio(figures) for case, figures in found[name].items()}
        for name, label in CHARTED.items()
        if name in found
    }
    if panels:
        title = "graphopt's speed-up over the faster of eager and Inductor"
        PAGE.with_suffix(".svg").write_text(chart.draw(title, panels))
    if missing := [name for name in SUITES if name not in found]:
        print(f"Left as they were, for lack of complete figures: {', '.join(missing)}")
