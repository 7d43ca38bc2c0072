"""Terminal output: escaping, diagnostics, tables and progress bars."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import typer
lazy from rich.console import Console
lazy from rich.progress import Progress


def escape_unprintable(text: str) -> str:
    """Backslash-escape control characters, so that input files cannot inject terminal codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_diagnostic(message: str) -> None:
    """Print `message` to stderr as one line."""
    typer.echo(f"calibrant: {escape_unprintable(message)}", err=True)


def format_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield one indented line for each row, with the cells left-aligned in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip()


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a setter of the completed fraction. The bar is drawn only if stderr is a terminal."""
    if not sys.stderr.isatty():  # avoids the import of rich
        yield lambda fraction: None
        return
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(label, total=1)
        yield lambda fraction: progress.update(task, completed=fraction)
