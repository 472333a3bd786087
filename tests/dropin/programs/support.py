from pathlib import Path

SOURCES = Path(__file__).with_name("sources")


def line_of(file, comment):
    """How a report names the line of a source that ends with this comment."""
    lines = (SOURCES / file).read_text("utf-8").splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if line.endswith(f"// {comment}")]
    return f'{file}", line {number},'
