"""Keeps the latest figures of each case, and writes them into the performance page."""

import json
import re
from pathlib import Path

import chart
import tables
from measure import Figures
from suites import SUITES

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/bench"
PAGE = ROOT / "docs/performance.md"
CHARTED = {
    "training": "fp32 training",
    "avx2": "fp32 training, AVX2",
    "bf16": "bf16 training",
    "inference": "inference",
}


def load(suite: str) -> dict[str, Figures]:
    file = FOLDER / f"{suite}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def save(suite: str, case: str, figures: Figures) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{suite}.json").write_text(json.dumps(load(suite) | {case: figures}, indent=1))


def complete(name: str) -> dict[str, Figures] | None:
    """None unless every case was last measured with every system."""
    suite, saved = SUITES[name], load(name)
    if all(saved.get(case, {}).keys() == set(suite.columns) for case in suite.cases):
        return {case: saved[case] for case in suite.cases}
    return None


def write_page() -> None:
    page = PAGE.read_text()
    found = {name: results for name in SUITES if (results := complete(name))}
    for name, results in found.items():
        between = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        table = f"\n{tables.table(SUITES[name], results)}\n\n"
        page, count = re.subn(between, table, page, count=1, flags=re.DOTALL)
        if count != 1:
            raise SystemExit(f"error: {PAGE} needs one place for the table '{name}'")
    PAGE.write_text(page)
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
