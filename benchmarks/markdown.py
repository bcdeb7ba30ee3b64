"""Tables for the terminal and for docs/performance.md."""

from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def table(header: list[str], rows: list[list[str]]) -> str:
    cells = [
        [" ".join(cell.split()).replace("|", "\\|").replace("<", "&lt;") for cell in row] for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def publish(section: str, text: str, write: bool, page: Path = PAGE) -> None:
    """Print `text` and, if asked, put it between the page's markers for `section`."""
    print(text)
    if write:
        start, end = f"<!-- {section} -->", f"<!-- end of {section} -->"
        before, rest = page.read_text(encoding="utf-8").split(start)
        page.write_text(f"{before}{start}\n{text}\n{end}{rest.split(end)[1]}", encoding="utf-8")
