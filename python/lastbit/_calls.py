"""Runs the command for the package's functions."""

import subprocess

from lastbit._command import environment, executable


def run(*words: str) -> subprocess.CompletedProcess[str]:
    """Raises RuntimeError if the command did not reach a verdict."""
    process = subprocess.run(
        [executable(), *words], env=environment(), capture_output=True, text=True, errors="replace"
    )
    if process.returncode not in (0, 1, 2):
        raise RuntimeError(f"lastbit ended with status {process.returncode}: {process.stderr}")
    return process
