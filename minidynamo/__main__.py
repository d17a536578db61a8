"""`python -m minidynamo`, and the `minidynamo` command."""

import sys
from typing import Any

from minidynamo import plugins


def main() -> Any:
    command = plugins.NAMES.find("main")
    return command() if command else "The command belongs to a plug-in that has been deleted."


if __name__ == "__main__":
    sys.exit(main())
