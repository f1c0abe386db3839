#!/usr/bin/env python
"""`mupkit check`, straight from a checkout."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from mupkit.cli.main import main

    sys.exit(main(["check", *sys.argv[1:]]))
