"""One target without atheris: `python -m tests.fuzz.seeded NAME MUTANTS`.

It checks each seed, and then that many mutations of the seeds, which are the same in every run.
"""

import sys
from random import Random

from .target import Target, confine, load

_MOST_EDITS = 3


def mutant(target: Target, random: Random) -> bytes:
    """A seed in which a few short spans are each cut, or replaced by a word or a byte."""
    data = random.choice(target.seeds)
    for _ in range(random.randint(1, _MOST_EDITS)):
        start = random.randint(0, len(data))
        end = start + random.choice((0, 0, 1, 4))
        piece = random.choice((b"", random.randbytes(1), *random.choices(target.words, k=3)))
        data = data[:start] + piece + data[end:]
    return data


def main(name: str, mutants: int) -> None:
    confine()
    target, random = load(name), Random(0)
    inputs = [*target.seeds, *(mutant(target, random) for _ in range(mutants))]
    for data in inputs:
        try:
            target.check(data)
        except Exception as error:
            error.add_note(f"The input was {data!r}")
            raise
    print(len(inputs))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
