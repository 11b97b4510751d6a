"""How a case ended, and the file that keeps that between runs."""

import enum
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from conformance.database import DTYPES, Case


class Status(enum.StrEnum):
    """A case has the last of these that any of its samples has."""

    NOT_CAPTURABLE = "not capturable"
    GENERATED = "generated"
    LIBTORCH = "left to libtorch"
    AS_TRACED = "typed as traced"
    REFUSED = "refused"
    CRASHED = "crashed"
    WRONG = "wrong"


PASSES = (Status.GENERATED, Status.LIBTORCH)
FAULTS = (Status.CRASHED, Status.WRONG)


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str = ""
    compared: int = 0  # samples
    fallbacks: list[str] = field(default_factory=list)
    # The generated ops whose inferred types are not those that PyTorch recorded.
    inferred_otherwise: list[str] = field(default_factory=list)


def failure(status: Status, error: BaseException) -> Outcome:
    return Outcome(status, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")


def combined(by_sample: Mapping[int, Outcome]) -> Outcome:
    if not by_sample:
        return Outcome(Status.NOT_CAPTURABLE, "eager runs no sample")
    number, worst = max(by_sample.items(), key=lambda item: list(Status).index(item[1].status))
    return Outcome(
        worst.status,
        worst.detail and f"sample {number}: {worst.detail}",
        sum(outcome.compared for outcome in by_sample.values()),
        sorted({op for outcome in by_sample.values() for op in outcome.fallbacks}),
        sorted({op for outcome in by_sample.values() for op in outcome.inferred_otherwise}),
    )


def append(path: Path, outcomes: Mapping[Case, Outcome]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(asdict(k) | asdict(v)) + "\n" for k, v in outcomes.items())


def read(path: Path) -> dict[Case, Outcome]:
    """A later line replaces an earlier one. One that a kill cut short is dropped."""
    outcomes = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        try:
            fields = json.loads(line)
        except ValueError:
            continue
        case = Case(fields.pop("entry"), fields.pop("dtype"))
        outcomes[case] = Outcome(Status(fields.pop("status")), **fields)
    return outcomes


def table(outcomes: Mapping[Case, Outcome]) -> str:
    def row(label: str, chosen: Iterable[Outcome]) -> list[object]:
        chosen = list(chosen)
        counts = Counter(outcome.status for outcome in chosen)
        capturable = len(chosen) - counts[Status.NOT_CAPTURABLE]
        share = sum(counts[status] for status in PASSES) / max(capturable, 1)
        totals = [len(chosen), sum(outcome.compared for outcome in chosen)]
        inferred = sum(bool(outcome.inferred_otherwise) for outcome in chosen)
        return [label, *totals, *(counts[status] for status in Status), f"{share:.1%}", inferred]

    dtypes = [name for name in DTYPES if any(case.dtype == name for case in outcomes)]
    head = ["dtype", "entries", "samples", *Status, "pass", "inferred otherwise"]
    rows = [row(name, (v for k, v in outcomes.items() if k.dtype == name)) for name in dtypes]
    lines = [head, ["---"] * len(head), *rows, row("all", outcomes.values())]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
