"""A short run of each target, which also keeps the targets in step with the code."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.target import ENVIRONMENT, SUBJECTS

MUTANTS = 200


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_parser_keeps_its_promises_on_mutated_input(name):
    finished = subprocess.run(
        [sys.executable, "-m", "tests.fuzz.seeded", name, str(MUTANTS)],
        cwd=Path(__file__).parents[2],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    if finished.returncode:
        pytest.fail(finished.stderr, pytrace=False)
    assert int(finished.stdout) > MUTANTS
