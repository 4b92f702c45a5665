import sys

from narrowgauge._cli import main

sys.exit(main())
