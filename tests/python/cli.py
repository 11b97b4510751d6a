"""Runs the command line."""

import subprocess


def run(*arguments, **options):
    command = ["graphopt", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def succeed(*arguments):
    """Returns what it prints."""
    result = run(*arguments, "--quiet")
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(status, *arguments, **options):
    """Returns the message."""
    result = run(*arguments, **options)
    assert result.returncode == status, result.stderr
    return result.stderr
