import sys

from caldgemm.cli import main

sys.exit(main())
