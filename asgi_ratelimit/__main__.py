"""`python -m asgi_ratelimit` is the `asgi-ratelimit` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
