import sys

from pyvil.cli import main

sys.exit(main())
