import sys

from gradcost.cli import main

sys.exit(main())
