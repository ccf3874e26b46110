"""Generate docs/api.md from the docstrings of the public API: `python docs/generate_api.py`."""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
LINE_LENGTH = 100
INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `python docs/generate_api.py`. Do not edit. -->

[The library](library.md) has examples. Import each name from the module that its heading shows.
Result types and argument types have none, since you never need to import them."""

# The members of each section, relative to `bnc`. True shows each one's module in its heading.
SECTIONS = {
    "Core": (True, "Classifier load embed Data BncError"),
    "Result types": (
        False,
        """model.Adaptation estimation.accuracy.Estimate estimation.gate.Check
        estimation.gate.Gate estimation.gate.ClassFigures model.OperatingPoint
        estimation.metrics.Evaluation estimation.metrics.ClassScore
        estimation.metrics.Confusion inputs.dataset.Dataset""",
    ),
    "Argument types": (
        False,
        """inputs.dataset.DataSource inputs.dataset.Matrix inputs.dataset.Label
        inputs.dataset.LabelSource inputs.dataset.ClassSource backbones.BackboneSource
        backbones.Transform""",
    ),
    "PyTorch": (True, "nn.BNCHead nn.entropy"),
    "Benchmark": (
        True,
        """benchmark.run benchmark.run_on_features benchmark.format_tables
        benchmark.write_results benchmark.Domain benchmark.Result""",
    ),
}
# Other modules call these methods, but users do not.
INTERNAL_METHODS = {"is_excluded", "filter_rows"}


def render_reference() -> str:
    """Return the text of docs/api.md. The source is parsed, and never imported."""
    package = griffe.load("bnc", search_paths=[ROOT / "src"], docstring_parser="google")
    contents, body = [], []
    for title, (is_qualified, paths) in SECTIONS.items():
        body.append(f"## {title}")
        links = []
        for path in paths.split():
            member = package[path]
            name = f"bnc.{path}" if is_qualified else member.name
            links.append(f"[`{name}`](#{name.replace('.', '').lower()})")
            body += _render_member(member.final_target if member.is_alias else member, name, 3)
        contents.append(f"- **{title}:** {', '.join(links)}")
    text = "\n\n".join([INTRODUCTION, "\n".join(contents), *body]) + "\n"
    return re.sub(r"\bdocs/([\w-]+\.md)(?!\))", r"[\1](\1)", text)


def _render_member(member: griffe.Object, name: str, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if member.is_attribute:  # A second name, such as `load = Classifier.load`.
        yield f"The same as [`{member.value}`](#{str(member.value).replace('.', '').lower()})."
        return
    if member.is_function or (member.is_class and name.startswith("bnc.") and member.parameters):
        yield _render_signature(member)
    yield from _render_docstring(member)
    if not member.is_class:
        return
    children = [child for child in member.members.values() if not child.name.startswith("_")]
    for child in children:
        if "property" in child.labels:
            yield f"**Property `{child.name}`:** {child.docstring.value}"
    for child in children:
        if child.is_function and child.name not in INTERNAL_METHODS:
            yield from _render_member(child, f"{member.name}.{child.name}", level + 1)


def _render_signature(member: griffe.Function | griffe.Class) -> str:
    """Return a code block. Its language is `py`, since the tests execute `python` blocks."""
    parts = []
    for parameter in member.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        if parameter.name not in ("self", "cls"):
            default = (
                f" = {_resolve_constant(member, parameter.default)}" if parameter.default else ""
            )
            parts.append(f"{parameter.name}: {parameter.annotation}{default}")
    result = f" -> {member.returns}" if member.is_function else ""
    signature = f"{member.name}({', '.join(parts)}){result}"
    if len(signature) > LINE_LENGTH:
        signature = f"{member.name}(\n{''.join(f'    {part},\n' for part in parts)}){result}"
    return f"```py\n{signature}\n```"


def _resolve_constant(member: griffe.Object, default: str | griffe.Expr) -> str | griffe.Expr:
    """Replace a name such as `DEFAULT_METHOD` by its value."""
    return member.module[default.name].value if isinstance(default, griffe.ExprName) else default


def _render_docstring(member: griffe.Object) -> Iterator[str]:
    options = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
    for section in member.docstring.parse("google", **options):
        match section.kind.value:
            case "text":
                yield section.value
            case "parameters" | "attributes" as kind:
                rows = (f"| `{x.name}` | {_join_lines(x.description)} |" for x in section.value)
                yield "\n".join([f"| {kind[:-1]} | description |", "| --- | --- |", *rows])
            case "returns":
                yield f"**Returns:** {_join_lines(section.value[0].description)}"
            case "raises":
                for error in section.value:
                    yield f"**Raises `{error.annotation}`:** {_join_lines(error.description)}"
            case kind:
                raise ValueError(f"{member.path} has an unsupported docstring section {kind!r}")


def _join_lines(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(render_reference(), encoding="utf-8")
