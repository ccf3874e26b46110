"""The commands that compare methods, or describe a model, the backbones or the cache."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from bnc.cli import options as o
from bnc.cli.formatting import format_json, format_model, format_table
from bnc.errors import BncError


def run_benchmark(
    root: Annotated[Path, o.declare_argument("ROOT", "A tree of <domain>/<class>/ directories.")],
    backbone: o.Backbone,
    methods: Annotated[str, Option(metavar="A,B", help="What to compare.")] = "logistic,none,auto",
    scenarios: Annotated[
        str, Option(metavar="A,B", help="Any of full, long-tail, partial, single and tiny; or all.")
    ] = "full",
    sources: Annotated[
        str | None, Option(metavar="A,B", help="Only the shifts from these domains.")
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="How many seeds to run.")] = 3,
    output: Annotated[
        Path | None, o.declare_output("FILE", "Also save every run: .csv or .json.")
    ] = None,
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Draw the paper's Figures 2 to 5 here.")
    ] = None,
    as_json: o.Json = False,
    *,
    runtime: o.RuntimeOptions,
) -> None:
    """Compare methods on every shift between labelled domains.

    \b
    bnc benchmark office31 --backbone resnet50 --methods none,no-bn,bnc,cotrained,shot
    bnc benchmark pacs --sources photo,art_painting --scenarios all -o runs.csv
    """
    from bnc import benchmark

    results, claims = benchmark.run(
        root,
        backbone=backbone,
        methods=_split_names(methods),
        scenarios=list(benchmark.SCENARIOS) if scenarios == "all" else _split_names(scenarios),
        seeds=seeds,
        sources=_split_names(sources) if sources else None,
        output=output,
        figures=figures,
        **asdict(runtime),
    )
    print(format_json(results) if as_json else benchmark.format_tables(results))
    if claims:
        print(f"\n{claims}", file=sys.stderr if as_json else sys.stdout)


def run_info(model: o.ModelFile, as_json: o.Json = False) -> None:
    """Describe a model file.

    \b
    bnc info field.safetensors
    """
    from bnc.serialization import describe_model, load_model

    loaded = load_model(model)
    print(format_json(describe_model(loaded)) if as_json else format_model(loaded))


def run_backbones() -> None:
    """List the named backbones, with sizes and licences.

    \b
    bnc backbones
    """
    from bnc.backbones import CATALOGUE, DEFAULT_BACKBONE

    rows = [
        (name, f"{entry.download_mb} MB", entry.feature_count, entry.licence, entry.summary)
        for name, entry in CATALOGUE.items()
    ]
    print(format_table([("name", "download", "features", "licence", ""), *rows]))
    print(f"\n{DEFAULT_BACKBONE} is the default. A timm name or a directory of weights works too.")


def run_cache(
    clear: Annotated[bool, Option("--clear", help="Delete the cached features.")] = False,
    backbones: Annotated[
        bool, Option("--backbones", help="With --clear, delete the converted backbones too.")
    ] = False,
) -> None:
    """Show or clear the cache. BNC_CACHE_DIR moves it.

    \b
    bnc cache
    bnc cache --clear
    """
    from bnc.features.cache import clear_cache, summarize_cache

    if backbones and not clear:
        raise BncError("--backbones requires --clear")
    if clear:
        clear_cache(backbones=backbones)
    summary = summarize_cache()
    rows = [
        ("directory", summary.directory),
        ("converted backbones", f"{summary.backbone_bytes / 1e6:,.0f} MB"),
        ("features", f"{summary.feature_bytes / 1e6:,.0f} MB"),
        *((f"  {name}", f"{count:,} vectors") for name, count in summary.vector_counts.items()),
    ]
    print(format_table(rows))


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
