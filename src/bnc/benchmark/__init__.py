"""Compare methods on every shift between the labelled domains of a data set."""

from collections.abc import Sequence

from bnc._utils.files import PathLike
from bnc._utils.runtime import require_torch
from bnc.backbones import RuntimeConfig
from bnc.benchmark.protocol import (
    SCENARIOS,
    Domain,
    Result,
    check_options,
    load_domains,
    run_on_features,
)
from bnc.benchmark.tables import format_tables, write_results
from bnc.outputs.overwrite import check_output

__all__ = [
    "SCENARIOS",
    "Domain",
    "Result",
    "format_tables",
    "load_domains",
    "run",
    "run_on_features",
    "write_results",
]


def run(
    root: PathLike,
    *,
    backbone: str,
    methods: Sequence[str],
    scenarios: Sequence[str] = ("full",),
    seeds: int = 3,
    sources: Sequence[str] | None = None,
    output: PathLike | None = None,
    figures: PathLike | None = None,
    precision: str = "auto",
    device: str = "auto",
) -> tuple[list[Result], str | None]:
    """Run the benchmark on files, as `bnc benchmark` does.

    Args:
        root: A `<domain>/<class>/` tree, or a directory with one feature file per domain.
        backbone: The name or path of the backbone that embeds the images.
        methods: The names of the methods to compare.
        scenarios: Any of `SCENARIOS`.
        seeds: The number of seeds.
        sources: The domains that shifts start from. By default, all of them.
        output: A `.csv` or `.json` file to write the results to.
        figures: A directory to write the paper's Figures 2 to 5 to. Needs the extra `torch`.
        precision: The precision of the backbone, as in `RuntimeConfig`.
        device: The device of the backbone, as in `RuntimeConfig`.

    Returns:
        The results, and a Markdown table of the paper's claims, which is None without `figures`.

    Raises:
        BncError: If an option, an output path or the data is invalid.
    """
    # Validate before embedding the images, which may take an hour.
    check_options(methods, scenarios, seeds)
    if output:
        check_output(output, "benchmark results", (".csv", ".json"))
    if figures:
        require_torch("drawing the figures", "matplotlib")
        from bnc.benchmark.figures import check_figure_directory, draw_figures, format_findings

        check_figure_directory(figures)
    runtime = RuntimeConfig(precision, device)
    domains = load_domains(root, backbone=backbone, sources=sources, runtime=runtime)
    results = run_on_features(domains, methods=methods, scenarios=scenarios, seeds=seeds)
    if output:
        write_results(output, results)
    if not figures:
        return results, None
    return results, format_findings(draw_figures(domains, figures, seeds=seeds))
