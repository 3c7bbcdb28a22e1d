#!/usr/bin/env python3
"""dgemm_bench, run from a checkout."""

import sys

from caldgemm.cli import bench_main

if __name__ == "__main__":
    sys.exit(bench_main())
