"""The process grid, and what each of its ranks keeps from call to call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from mpi4py import MPI

from caldgemm.api import empty_for
from caldgemm.arrays import Matrix
from caldgemm.backends.selection import chosen_devices
from caldgemm.config import Config, Placement
from caldgemm.engine import Engine, node_share
from caldgemm.errors import CaldgemmError
from caldgemm.mpi.agreement import Agreement
from caldgemm.mpi.layout import Pair, integer_pair, squarest_grid
from caldgemm.mpi.network import Network
from caldgemm.report import Report
from caldgemm.system import memory, topology


class Grid:
    """A communicator's ranks in rows and columns, each with an engine on its part of the node.

    Making and closing a grid are collective. Use it from one thread at a time.

    Parameters
    ----------
    shape : (int, int), optional
        The rows and columns of ranks. By default, the squarest.
    order : {"C", "F"}, optional
        Whether the ranks fill it row by row, as in BLACS's default, or column by column.
    comm : mpi4py.MPI.Intracomm, optional
        The ranks. By default, all.
    config : Config, optional
        The settings, in which `devices` and `placement` describe the whole node.

    Attributes
    ----------
    shape : (int, int)
        The rows and columns of ranks.

    Raises
    ------
    TypeError, ValueError
        If an argument is invalid, or `shape` or `order` differs between ranks.
    """

    def __init__(
        self,
        shape: Pair | None = None,
        *,
        order: Literal["C", "F"] = "C",
        comm: MPI.Intracomm | None = None,
        config: Config | None = None,
    ) -> None:
        comm = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(f"comm must be an intracommunicator that holds this rank, not {comm!r}")
        agreement = Agreement(comm)
        with agreement.together():
            self._shape = _checked_shape(shape, comm.size)
            if order not in ("C", "F"):
                raise ValueError(f"order must be 'C' or 'F', not {order!r}")
            if not isinstance(config, Config | None):
                raise TypeError(f"config must be a caldgemm.Config, not {config!r}")
        agreement.require_same(shape=self._shape, order=order)
        self._state: RankState | None = RankState(
            comm, _places(self._shape, order), config or Config()
        )
        self._coordinates, self._config = self._state.network.place, self._state.engine.config
        self._last_report: Report | None = None

    @property
    def shape(self) -> Pair:
        return self._shape

    @property
    def coordinates(self) -> Pair:
        """The row and column of this rank."""
        return self._coordinates

    @property
    def config(self) -> Config:
        """The given settings, narrowed to this rank's devices, memory and cores."""
        return self._config

    @property
    def last_report(self) -> Report | None:
        """The part of this rank in the last pdgemm, or None if that failed."""
        return self._last_report

    def close(self) -> None:
        """Free the engine, panels and communicators. Matrices keep their local arrays."""
        state, self._state = self._state, None
        if state is not None:
            state.engine.close()
            state.network.close()

    def __enter__(self) -> Grid:
        state_of(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Grid of {self._shape[0]}x{self._shape[1]} ranks, at {self._coordinates}>"


class RankState:
    """One rank's engine, communicators and panel buffers. Making it is collective."""

    def __init__(self, comm: MPI.Intracomm, places: list[Pair], config: Config) -> None:
        node = comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank)
        visible = node_share.devices_seen(config)
        same_devices, same_cores = _among_alike(node, visible), _among_alike(node, _cores(config))
        self.node_size = node_size = node.size
        node.Free()
        with Agreement(comm).together():
            if (launched := node_share.launcher_rank()) and launched[1] > node_size:
                # The node has ranks outside this communicator, which only the launcher knows of.
                config, node_size = node_share.share_of_node(config, *launched), launched[1]
            elif node_size > 1:
                config = node_share.share_of_devices(config, *same_devices)
                config = node_share.share_of_cores(config, *same_cores)
                config = node_share.share_of_threads(config, 1, node_size)
            self.engine = Engine(config)
            has_gpu = any(device.type != "cpu" for device in chosen_devices(config))
            cores = topology.usable_cores(config.placement or Placement())
            copy_threads = config.copy_threads or topology.thread_budget(cores)
            self.memory_bytes = memory.total_bytes() // node_size
        self.any_gpu: bool = comm.allreduce(has_gpu, MPI.LOR)
        self.network = Network(comm, places, copy_threads, cores)
        self._buffers: list[Matrix] = []

    def buffers(self, sizes: Sequence[int]) -> list[Matrix]:
        """Return flat pinned arrays of at least these sizes. They are kept, as pinning is slow."""
        held = [buffer.size for buffer in self._buffers]
        if len(held) < len(sizes) or any(old < new for old, new in zip(held, sizes, strict=False)):
            self._buffers = []
            self._buffers = [empty_for(self.engine.config, size) for size in sizes]
        return self._buffers[: len(sizes)]


def state_of(grid: Grid) -> RankState:
    if not isinstance(grid, Grid):
        raise TypeError(f"grid must be a caldgemm.mpi.Grid, not {grid!r}")
    if grid._state is None:
        raise CaldgemmError("this grid is closed")
    return grid._state


def _checked_shape(shape: Pair | None, size: int) -> Pair:
    if shape is None:
        return squarest_grid(size)
    rows, columns = integer_pair("the grid's shape", shape, least=1)
    if rows * columns != size:
        raise ValueError(f"a {rows}x{columns} grid needs {rows * columns} ranks, not {size}")
    return rows, columns


def _places(shape: Pair, order: str) -> list[Pair]:
    rows, columns = shape
    if order == "C":
        return [(row, column) for row in range(rows) for column in range(columns)]
    return [(row, column) for column in range(columns) for row in range(rows)]


def _among_alike(node: MPI.Comm, trait: object) -> Pair:
    """Return this rank's index among the node's ranks with the same trait, and their count."""
    traits = node.allgather(trait)
    return traits[: node.rank].count(trait), traits.count(trait)


def _cores(config: Config) -> set[int]:
    return set(topology.allowed_cores()).difference((config.placement or Placement()).avoid_cores)
