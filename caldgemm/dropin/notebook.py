"""The statistics of each cell of a Jupyter kernel, in the notebook.

The import hook runs this file by its path.
"""

import ctypes
import os
import sys
from typing import Any

_MOST_BYTES = 1 << 17


def adapt(zmqshell: Any) -> None:
    if os.environ["CALDGEMM_RUN_STATS"] == "0":
        return
    summarise_cell = ctypes.CDLL(None).caldgemm_summarise_cell
    init_events = zmqshell.ZMQInteractiveShell.init_events

    def since_last_time(_: object = None) -> str:
        summarise_cell(text := ctypes.create_string_buffer(_MOST_BYTES), ctypes.c_size_t(len(text)))
        return text.value.decode()

    def show(_: object) -> None:
        if text := since_last_time():
            sys.stderr.write(text)

    def init_events_and_ours(shell: Any) -> None:
        init_events(shell)
        shell.events.register("pre_run_cell", since_last_time)
        shell.events.register("post_run_cell", show)

    zmqshell.ZMQInteractiveShell.init_events = init_events_and_ours
