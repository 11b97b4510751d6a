"""The manual's commands and snippets work, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cli import run

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    page
    for pattern in ("*", "docs/*", "examples/*/*")
    for page in sorted(ROOT.glob(f"{pattern}.md"))
]
WITH_CODE = [page for page in PAGES if "```" in page.read_text()]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_can_be_followed(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    command = [sys.executable, Path(__file__).with_name("manual.py"), page]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-600:] + result.stderr[-3000:]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def test_each_link_leads_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_list_of_ops_is_current():
    assert (ROOT / "docs/ops.md").read_text() == run("ops").stdout, "graphopt ops > docs/ops.md"


def test_each_option_is_in_the_manual():
    helps = [run(*command, "--help").stdout for command in ([], ["inspect"], ["bundle"])]
    options = set(re.findall(r"--[a-z-]+", "".join(helps))) - {"--help", "--output"}
    assert {name for name in options if name not in (ROOT / "docs/cli.md").read_text()} == set()
    options = set(re.findall(r"--[a-z-]+", run("run", "--help").stdout)) - {"--help", "--output"}
    assert {name for name in options if name not in (ROOT / "docs/deploy.md").read_text()} == set()
