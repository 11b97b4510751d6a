"""The outcome that each case is known to have, so that no change of one goes unnoticed."""

from collections.abc import Mapping
from pathlib import Path

from conformance.database import Case
from conformance.outcomes import Outcome, Status

# A line for each case that is not simply generated, at the default seed and number of samples.
_FILE = Path(__file__).with_name("pins.txt")


def _read() -> dict[str, Status]:
    lines = (line.rpartition(": ") for line in _FILE.read_text().splitlines())
    return {case: Status(status) for case, _, status in lines}


def changes(outcomes: Mapping[Case, Outcome]) -> list[str]:
    pinned = _read()
    return [
        f"changed: {case}: from {expected} to {outcome.status}"
        for case, outcome in outcomes.items()
        if outcome.status != (expected := pinned.get(str(case), Status.GENERATED))
    ]


def update(outcomes: Mapping[Case, Outcome]) -> None:
    pinned = _read() | {str(case): outcome.status for case, outcome in outcomes.items()}
    kept = sorted(item for item in pinned.items() if item[1] != Status.GENERATED)
    _FILE.write_text("".join(f"{case}: {status}\n" for case, status in kept))
