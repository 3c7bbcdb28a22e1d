"""The model of pdgemm's efficiency, against cases that can be worked out by hand."""

import math

import pytest
from support import ROOT

from benchmarks.harness.tables import table
from benchmarks.pdgemm_model import TABLE, Cluster, efficiency, model

FREE = {"network_gbits": math.inf, "pack_gbytes": math.inf, "latency_microseconds": 0}


def test_the_docs_show_what_the_command_prints():
    heading, _, *lines = table([row for row in model() if row.table == TABLE]).splitlines()
    page = (ROOT / "docs/mpi.md").read_text(encoding="utf-8")
    assert heading in page and len(lines) == 6 and "\n".join(lines) in page


def test_free_messages_lose_nothing():
    assert efficiency(Cluster(**FREE), 64, 131072) == pytest.approx(1)


def test_shallow_panels_wait_for_c():
    # A step does 2 * 1000 flops on each element of C, which takes 8 bytes of the link.
    cluster = Cluster(**FREE, depth=1000, block=500)
    assert efficiency(cluster, 4, 100_000) == pytest.approx(2000 / 8 * 40e9 / 50e12)


def test_only_the_first_gather_shows_on_a_fast_network():
    # On 2x2 nodes each of the two panels crosses a link once; there are 16 steps.
    gather, product = 2 * 8 * 8192 * 65536 / 50e9, 2 * 8192 * 65536**2 / 50e12
    cluster = Cluster(**FREE | {"network_gbits": 400})
    assert efficiency(cluster, 4, 131072) == pytest.approx(16 * product / (gather + 16 * product))
