"""Prints a benchmark's results."""


def print_table(rows):
    """Print each of `rows` as soon as it is generated, as a Markdown table.

    The first row is the header. Numeric cells are rounded to integers.
    """
    for index, row in enumerate(rows):
        cells = (cell if isinstance(cell, str) else f"{cell:,.0f}" for cell in row)
        print("|", " | ".join(cells), "|", flush=True)
        if index == 0:
            print("|---" * len(row) + "|")
