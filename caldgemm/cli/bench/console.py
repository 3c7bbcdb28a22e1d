"""CALDGEMM's two kinds of line, each with a flag that silences it."""

from caldgemm.cli.bench.options import Options
from caldgemm.cli.console import Console


class BenchConsole(Console):
    def __init__(self, options: Options) -> None:
        super().__init__("dgemm_bench", options.json, not options.quiet_driver, options.debug)
        self._options = options

    def engine(self, text: str) -> None:
        if not self._options.quiet:
            self.result(text)

    def driver(self, text: str) -> None:
        if not self._options.quiet_driver:
            self.result(text)
