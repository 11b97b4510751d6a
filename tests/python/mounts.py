"""Runs a command with a mount that only it can see."""

import subprocess

import pytest


def run_with_mount(mount, command, **options):
    """`mount` is the arguments of mount(8). The test is skipped where they are not allowed."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*prefix, f"mount {mount}"], capture_output=True).returncode != 0:
        pytest.skip("a process cannot have mounts of its own here")
    whole = [*prefix, f'mount {mount} && exec "$@"', "sh", *map(str, command)]
    return subprocess.run(whole, capture_output=True, text=True, **options)
