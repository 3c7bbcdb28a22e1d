"""Run on four ranks by test_mpi.py: the ranks of a node divide its devices and cores."""

import os
from unittest import mock

from mpi.product_cases import check_product
from mpi4py import MPI

from caldgemm import Config, Placement
from caldgemm.backends.selection import chosen_devices
from caldgemm.mpi import Grid
from caldgemm.system import topology

WORLD = MPI.COMM_WORLD


def case_every_step_is_emulated(grid):
    with Grid(config=Config(devices="cpu:0", use_blas=False, emulation=True)) as emulating:
        check_product(emulating, (40, 30, 90), [[(8, 8)]] * 3, flags=(False, False), depth=45)
        (worker,) = emulating.last_report.workers
        assert worker.emulated_flops == worker.flops > 0


def case_four_ranks_share_two_devices(grid):
    config = Config(devices="cpu:0,1", use_blas=False, device_memory=4 << 20)
    with Grid(config=config) as shared:
        assert chosen_devices(shared.config) == [chosen_devices(config)[WORLD.rank // 2]]
        assert shared.config.device_memory == 2 << 20
        check_product(shared, (70, 50, 90), [[(8, 8)]] * 3, flags=(False, True), depth=45)
        assert [worker.kind for worker in shared.last_report.workers] == ["opencl"]
        assert 0 < shared.last_report.peak_device_bytes <= 2 << 20


def case_a_device_that_one_rank_alone_sees_is_not_divided(grid):
    config = Config(devices="cpu:0", device_memory=4 << 20)
    with (
        mock.patch.dict(os.environ, ROCR_VISIBLE_DEVICES=str(min(WORLD.rank, 2))),
        Grid(config=config) as shared,
    ):
        assert shared.config.device_memory == (4 << 20 if WORLD.rank < 2 else 2 << 20)


def case_ranks_bound_to_one_socket_split_its_cores(grid):
    socket = range(8) if WORLD.rank % 2 else range(8, 16)
    with (
        mock.patch.object(topology, "allowed_cores", lambda: tuple(socket)),
        Grid(config=Config(devices="none")) as shared,
    ):
        cores = topology.usable_cores(shared.config.placement or Placement())
    assert cores == tuple(socket[4:] if WORLD.rank // 2 else socket[:4])
