"""Prints figures as Markdown, ready for the docs."""

from collections.abc import Iterable


def format_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    header = list(header)
    return "".join("| " + " | ".join(map(str, cells)) + " |\n" for cells in (header, ["---"] * len(header), *rows))


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    print(format_table(header, rows), flush=True)
