"""Figures as Markdown tables."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from measure import Figures
from suites import UNITS, Suite


def row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def header(columns: Sequence[str]) -> str:
    return f"{row(columns)}\n{row(['---', *['---:'] * (len(columns) - 1)])}"


def ratio_of(suite: Suite, figures: Figures) -> float | None:
    """None if a system that it needs was skipped."""
    try:
        return suite.ratio(figures)
    except (KeyError, ValueError, ZeroDivisionError):
        return None


def suite_header(suite: Suite) -> str:
    columns = [f"{column} {suite.unit}" for column in suite.columns]
    return header(["", *columns, *suite.shares, suite.ratio_name])


def case_row(suite: Suite, case: str, figures: Figures) -> str:
    cells = [
        _number(figures[column] / UNITS[suite.unit]) if column in figures else ""
        for column in suite.columns
    ]
    cells += [f"{share(figures):.0%}" if figures else "" for share in suite.shares.values()]
    ratio = ratio_of(suite, figures)
    return row([case, *cells, "" if ratio is None else suite.ratio_format.format(ratio)])


def mean_rows(suite: Suite, results: Mapping[str, Figures]) -> list[str]:
    """None for a single case, or without every ratio."""
    ratios = [ratio for figures in results.values() if (ratio := ratio_of(suite, figures))]
    if len(ratios) < max(len(results), 2):
        return []
    mean = suite.ratio_format.format(statistics.geometric_mean(ratios))
    return [
        row(["geometric mean", *[""] * (len(suite.columns) + len(suite.shares)), f"**{mean}**"])
    ]


def mean_and_range(suite: Suite, results: Mapping[str, Figures]) -> list[str]:
    ratios = [suite.ratio(figures) for figures in results.values()]
    return [suite.ratio_format.format(f(ratios)) for f in (statistics.geometric_mean, min, max)]


def table(suite: Suite, results: Mapping[str, Figures]) -> str:
    rows = [case_row(suite, case, figures) for case, figures in results.items()]
    return "\n".join([suite_header(suite), *rows, *mean_rows(suite, results)])


def _number(value: float) -> str:
    """Three digits, or all of those before the point."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
