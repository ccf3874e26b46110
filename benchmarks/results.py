"""Generate the results tables of the docs and the README from results.json.

    python -m benchmarks.results

A page holds a table between the lines `<!-- results: NAME -->` and `<!-- end -->`. The block
`headline` is the README's summary, which quotes cells of the other tables.
"""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
RESULTS_FILE = Path("benchmarks/results.json")
BLOCK = re.compile(r"^<!-- results: (\S+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
_NUMERIC_CELL = re.compile(r"$|[-−+*\d](?![\d,]+ images)")

# Columns that one table displays and another stores: title, table, column, index in the cell.
_JOINED_COLUMNS = {
    "accuracy.class_names": [
        ("with names: none", "accuracy.scenarios", "full", 1),
        ("with names: auto", "accuracy.scenarios", "full", 2),
    ],
    "estimate.shifts": [("accuracy", "accuracy.shifts", "auto", 0)],
    "estimate.out_of_distribution": [("target alone", "estimate.shifts", "estimate", 0)],
}
_HEADLINE_SHIFTS = {
    "radar, from simulated to measured": "sar_vehicles, simulated to measured",
    "circuit boards, from line scan to colour": "pcb_defects, line_scan to color_camera",
    "circuit boards, from colour to line scan": "pcb_defects, color_camera to line_scan",
    "leaf diseases, from lab to field": "plant_disease, lab to field",
    "leaf diseases, from field to lab": "plant_disease, field to lab",
    "blood cells, from lab 1 to lab 2": "blood, lab1 to lab2",
    "blood cells, from lab 2 to lab 1": "blood, lab2 to lab1",
    "solar cells, from mono to poly": "solar, mono to poly",
    "aerial views, from high up to low": "aerial, high to low",
    "groceries, from catalogue to store": "grocery, catalogue to stores-b",
}
_REAL = "real shifts, siglip-base"


@dataclass(frozen=True)
class Table:
    """One measured table.

    Attributes:
        method: What the figures are and how they were measured.
        command: The command that measures the table, or None if no script does.
        hardware: The processor, or None if it was not recorded.
        python: The Python version, or None if it was not recorded.
        header: The column titles.
        rows: The formatted cells. The first cell of a row is its label, and " / " separates
            several figures in one cell.
    """

    method: str
    command: str | None
    hardware: str | None
    python: str | None
    header: list[str]
    rows: list[list[str]]

    def get_cell(self, label: str, column: str) -> str:
        """Return the cell of `column` in the row `label`."""
        return {row[0]: row for row in self.rows}[label][self.header.index(column)]


type Results = dict[str, Table]


def load_results(repository: Path = REPOSITORY) -> Results:
    """Read the results file."""
    tables = json.loads((repository / RESULTS_FILE).read_text(encoding="utf-8"))
    return {name: Table(**fields) for name, fields in tables.items()}


def record_table(name: str, table: Table, repository: Path = REPOSITORY) -> None:
    """Add or replace one table in the results file, and regenerate the pages."""
    results = load_results(repository) | {name: table}
    tables = {key: asdict(results[key]) for key in sorted(results)}
    text = json.dumps(tables, indent=1, ensure_ascii=False)
    # One line for each row, so that a diff shows which rows changed.
    text = re.sub(r'\[\n +(".*",?\n +)+\]', _collapse_list, text)
    (repository / RESULTS_FILE).write_text(f"{text}\n", encoding="utf-8")
    write_pages(repository)


def list_pages(repository: Path = REPOSITORY) -> list[Path]:
    """Return the Markdown files that may hold generated blocks."""
    return [repository / "README.md", *sorted(repository.glob("docs/**/*.md"))]


def write_pages(repository: Path = REPOSITORY) -> None:
    """Rewrite each page that has a stale block."""
    results = load_results(repository)
    for page in list_pages(repository):
        text = page.read_text(encoding="utf-8")
        if (current := render_page(text, results)) != text:
            page.write_text(current, encoding="utf-8")


def render_page(text: str, results: Results) -> str:
    """Return `text` with each block generated from `results`."""

    def render_block(match: re.Match[str]) -> str:
        name = match[1]
        body = _render_headline(results) if name == "headline" else _render_table(name, results)
        return f"<!-- results: {name} -->\n{body}\n<!-- end -->"

    return BLOCK.sub(render_block, text)


def format_markdown(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table, with the columns of figures aligned right."""
    _, *columns = zip(*rows, strict=True)
    rules = ["--:" if all(map(_NUMERIC_CELL.match, column)) else "---" for column in columns]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---", *rules], *rows))


def _render_table(name: str, results: Results) -> str:
    table = results[name]
    joined = _JOINED_COLUMNS.get(name, [])
    header = [table.header[0], *(title for title, *_ in joined), *table.header[1:]]
    rows = []
    for label, *cells in table.rows:
        quoted = [_quote_figure(results, label, *reference) for _, *reference in joined]
        rows.append([label, *quoted, *cells])
    provenance = f"Hardware: {table.hardware or 'not recorded'}."
    provenance += f" Python: {table.python or 'not recorded'}."
    if table.command:
        provenance += f" Command: `{table.command}`"
    return f"{table.method}\n\n{format_markdown(header, rows)}\n\n{provenance}"


def _quote_figure(results: Results, label: str, name: str, column: str, index: int) -> str:
    """Return a figure of another table, or a blank if that table has no row `label` yet."""
    if label not in (row[0] for row in results[name].rows):
        return ""
    return results[name].get_cell(label, column).split(" / ")[index]


def _render_headline(results: Results) -> str:
    shifts, labels = results["accuracy.shifts"], results["labels.shifts"]
    rows = [
        [
            title,
            *(shifts.get_cell(label, method) for method in ("logistic", "none", "auto")),
            *(labels.get_cell(label, column) for column in ("true prior", "50 random")),
        ]
        for title, label in _HEADLINE_SHIFTS.items()
    ]

    def get_means(group: str, scenario: str = "full") -> list[str]:
        return (
            results["accuracy.scenarios"].get_cell(f"{group}, siglip-base", scenario).split(" / ")
        )

    for index, title, group in (
        (8, "**mean of those eight specialised shifts**", "specialised shifts"),
        (11, "mean of eight real shifts", "real shifts"),
    ):
        stated = results["labels.priors"].get_cell(f"{group}, siglip-base", "true prior")
        labelled = results["labels.gain"].get_cell(f"{group}, 50 random", "with")
        rows.insert(index, [title, *get_means(group), stated, labelled])
    rows.append(["the same, with a long tail", *get_means("real shifts", "long-tail"), "", ""])
    for title, group in ("Office-31", "office31"), ("a third of PACS", "pacs-third"):
        paper = results["paper.scenarios"].get_cell(f"{group}, siglip-base, bnc", "full").split()[0]
        rows.append([f"{title} (the paper's method: {paper})", *get_means(group), "", ""])
    header = ["accuracy in %, default backbone", "logistic regression", "unadapted", "`auto`"]
    header += ["with the class prior", "with 50 labels"]

    original, adapted, tent = (
        results["own_classifier.methods"].get_cell(label, "mean")
        for label in ("original model", "own network", "Tent")
    )
    width, coverage = (
        results["estimate.summary"].get_cell(_REAL, column) for column in ("width", "coverage")
    )
    return f"""{format_markdown(header, rows)}

- Without labels, the estimated accuracy interval on the real shifts is {width} points wide on \
average, and holds in {coverage}% of runs.
- A fine-tuned ResNet-18 goes from {original}% to {adapted}% in its own network, where Tent \
reaches {tent}%.
- {_describe_throughput(results["speed.embedding.avx2"])}
- {_describe_throughput(results["speed.embedding.vnni"])}"""


def _describe_throughput(table: Table) -> str:
    pattern = re.compile(r"embed \d+ photographs, `siglip-base` \((.*) a second\)")
    match, row = next((match, row) for row in table.rows if (match := pattern.fullmatch(row[0])))
    return (
        f"On {table.hardware} and Python {table.python}, it embeds {match[1]} images a second, "
        f"{float(row[-1]):.1f} times as fast as a plain PyTorch loop."
    )


def _collapse_list(match: re.Match[str]) -> str:
    return json.dumps(json.loads(match[0]), ensure_ascii=False)


if __name__ == "__main__":
    write_pages()
