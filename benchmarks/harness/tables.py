"""Results as Markdown."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.harness.results import Results
from benchmarks.harness.rows import Row, row


def line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for one in rows for column in one.cells))
    texts = [
        [one.cells[name].text if name in one.cells else "" for name in columns] for one in rows
    ]
    if any("\n" in text for cells in texts for text in cells):  # a command's output
        return "\n".join(["```text", *(text for cells in texts for text in cells), "```"])
    return "\n".join([line(columns), "|" + "-|" * len(columns), *map(line, texts)])


def document(stored: Sequence[Results]) -> str:
    """Give each table once, with every part's rows, and then the targets and the machines."""
    rows = [one for results in stored for one in results.rows]
    tables: dict[str, list[Row]] = defaultdict(list)
    for one in (*rows, *_targets(rows), *_runs(stored)):
        tables[one.table].append(one)
    return "\n".join(f"## {title}\n\n{table(own)}\n" for title, own in tables.items())


def _targets(rows: Iterable[Row]) -> Iterator[Row]:
    for one in rows:
        case = ", ".join(cell.text for cell in list(one.cells.values())[:2] if not cell.target)
        for column, cell in one.cells.items():
            if cell.target:
                where = {"Table": one.table, "Row": case, "Column": column, "Figure": cell.text}
                verdict = "meets" if cell.is_met else "MISSES"
                yield row("Targets", where | {"Target": cell.target, "Verdict": verdict})


def _runs(stored: Sequence[Results]) -> Iterator[Row]:
    parts_by_fact: dict[tuple[str, str], list[str]] = defaultdict(list)
    for results in stored:
        run = {"Part": results.part, "Started": results.started, "Scale": f"{results.scale:g}"}
        state = "complete" if results.is_complete else "CUT SHORT"
        yield row("Runs", run | {"Seconds": f"{results.seconds:.0f}", "State": state})
        for fact in results.machine.items():
            parts_by_fact[fact].append(results.part)
    for (name, value), parts in parts_by_fact.items():
        used_by = (
            "all" if len(parts) == sum(bool(one.machine) for one in stored) else ", ".join(parts)
        )
        yield row("Measured on", {"What": name, "Which": value, "Parts": used_by})
