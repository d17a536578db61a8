"""`python -m minidynamo`, and the `minidynamo` command."""

import sys

from minidynamo.views.command_line import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
