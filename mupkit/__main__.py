import sys

from mupkit.cli.main import main

sys.exit(main())
