"""Follows one page of the manual, block by block, in the current folder: manual.py PAGE

A fence's first word says what is done with it, unless more words follow.
  python, sh    are run
  console       has commands after `$ `, each before lines that it must print; `...` is any text
  json, ir      are compiled as graphs
  cpp, c, cmake must have a file=
  text          is only shown
  file=NAME     saves the block, and checks a rule file, a target or C++ source
  rules, target check the block as such a file
  setup         builds or installs graphopt, which .ci/run and scripts/check_install do
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

from installation import ORIGINAL

ROOT = Path(__file__).resolve().parents[2]
PAIR = ROOT / "examples/own_pass/scaled.ir"
FENCE = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)


def shell(script):
    command = ["bash", "-e", "-o", "pipefail", "-c", script.replace("./dev exec ", "")]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def succeed(script):
    result = shell(script)
    assert result.returncode == 0, f"{script}\n{result.stdout}"


def follow_console(text):
    for entry in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, _, shown = entry.partition("\n")
        result = shell(command)
        assert (result.returncode != 0) == ("error:" in shown), f"{command}\n{result.stdout}"
        pattern = ".*".join(
            re.escape(part.strip()) for part in " ".join(shown.split()).split("...")
        )
        assert re.search(pattern, " ".join(result.stdout.split())), f"{command}\n{result.stdout}"


def save(name, text):
    Path(name).write_text(text)
    headers = f"-I{ROOT}/include -I{ORIGINAL}/lib/graphopt/include"
    checks = {
        ".rules": f"graphopt {PAIR} --emit ir -o - --rules {name}",
        ".target": f"graphopt --describe-target {name}",
        ".graph": f"graphopt {name} --emit source -o -",
        ".cpp": f"{os.environ['CXX']} -std=c++20 -fsyntax-only {headers} {name}",
        ".c": f"{os.environ['CC']} -fsyntax-only {headers} {name}",
    }
    succeed(checks.get(Path(name).suffix, "true"))


def follow(page):
    @functools.cache
    def reader_has():
        import manual_context

        return manual_context.prepare(page.name)

    for info, text in FENCE.findall(page.read_text()):
        print(f"```{info}\n{text}", flush=True)
        match info.split():
            case ["text"] | ["sh", "setup"]:
                pass
            case [_, option] if option.startswith("file="):
                save(option.removeprefix("file="), text)
            case [_, "rules" | "target" as kind]:
                save(f"snippet.{kind}", text)
            case ["json" | "ir"]:
                save("snippet.graph", text)
            case ["python"]:
                exec(text, reader_has())
            case ["sh" | "console" as kind]:
                if page.parent.name == "docs":
                    reader_has()
                (succeed if kind == "sh" else follow_console)(text)
            case _:
                raise AssertionError(f"a block of kind '{info}' cannot be checked")


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
