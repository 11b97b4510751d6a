"""Runs a script inside a report, in headless Chromium."""

import html
import json
import re
import shutil
import subprocess

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")

LISTENER = """<script>
const errors = [];
addEventListener("error", event => errors.push(event.message ?? "a resource failed"), true);
console.error = console.warn = (...parts) => errors.push(parts.join(" "));
const all = selector => [...document.querySelectorAll(selector)];
const textOf = selector => document.querySelector(selector).textContent;
const click = element => element.dispatchEvent(new MouseEvent("click", {bubbles: true}));
function type(text) {
  document.getElementById("search").value = text;
  document.getElementById("search").dispatchEvent(new Event("input"));
}
</script>"""

REPORTER = """<script>
let value = null;
try { value = (() => { %s })(); } catch (error) { errors.push(error.stack); }
document.body.dataset.outcome = JSON.stringify({value, errors});
</script>"""


def evaluate(report, script, *flags):
    """Returns what the script does, and asserts that the page raised no error."""
    head, tail = report.read_text().split("<head>", 1)
    copy = report.with_name("driven.html")
    copy.write_text(f"{head}<head>{LISTENER}{tail}{REPORTER % script}")
    command = [CHROMIUM, "--headless", "--no-sandbox", "--disable-gpu", "--window-size=1500,900"]
    # The page is one file, and the browser has no reason to reach for anything else.
    command += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={report.parent / 'profile'}", "--enable-logging=stderr"]
    command += ["--dump-dom", *flags, copy.as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    outcome = json.loads(html.unescape(re.search('data-outcome="(.*?)"', result.stdout)[1]))
    assert outcome["errors"] == []
    assert ":CONSOLE" not in result.stderr
    return outcome.get("value")
