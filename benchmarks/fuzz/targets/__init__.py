"""One module for each parser.

Each has `SEEDS` (inputs to start from), `WORDS` (pieces to splice in) and `check(data)`, which
raises if the product breaks a promise on that input.
"""

import pkgutil

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))
