"""The commands that turn a model or data into a result to use or read."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from bnc._utils.logging import logger
from bnc.cli import options as o
from bnc.cli.formatting import format_check, format_evaluation, format_json

_GATE_FAILED_STATUS = 3


def run_predict(
    model: o.ModelFile,
    data: o.Data,
    output: Annotated[
        Path | None,
        o.declare_output("FILE", "A .csv, .tsv, .jsonl or .parquet; else standard output."),
    ] = None,
    top_k: Annotated[int, Option("--top-k", "-k", metavar="K", min=1, help="Classes per row.")] = 1,
    min_confidence: Annotated[
        float | None,
        Option(metavar="X", help="Add the column `accepted`. `bnc check` finds the level to use."),
    ] = None,
    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="Also link each image into DIR/<label>/.")
    ] = None,
    copy: Annotated[bool, Option("--copy", help="Sort copies instead of links.")] = False,
    ray: o.Ray = None,
    backbone: o.MovedBackbone = None,
    *,
    runtime: o.RuntimeOptions,
    reading: o.ReadOptions,
) -> None:
    """Label images, as CSV, TSV, JSON Lines or Parquet.

    \b
    bnc predict field.safetensors photo.jpg
    bnc predict field.safetensors photos/field -o predictions.parquet --top-k 3
    bnc predict field.safetensors photos/field --sort-into sorted
    """
    from bnc.pipeline.prediction import write_predictions
    from bnc.serialization import load_model

    o.check_not_input(output, *data)
    write_predictions(
        load_model(model, backbone),
        reading.apply_to(data),
        output,
        runtime.config,
        top_k=top_k,
        min_confidence=min_confidence,
        sort_into=sort_into,
        copy=copy,
        ray=ray,
    )


def run_check(
    model: o.ModelFile,
    data: o.Data,
    labels: o.Labels = None,
    min_accuracy: Annotated[
        float | None,
        Option(metavar="X", help="The accuracy to require, from 0 to 1."),
    ] = None,
    min_recall: o.MinRecall = None,
    min_precision: o.MinPrecision = None,
    max_shift: Annotated[
        str | None, Option(metavar="LEVEL", help="none, small or moderate. It needs no labels.")
    ] = None,
    group_by: Annotated[
        str | None,
        Option(metavar="COLUMN", help="A column, or `directory`. Every group must pass."),
    ] = None,
    baseline: Annotated[
        Path | None,
        Option(metavar="MODEL", help="Fail unless a loss of 2 points against it is excluded."),
    ] = None,
    as_json: o.Json = False,
    backbone: o.MovedBackbone = None,
    *,
    runtime: o.RuntimeOptions,
    reading: o.ReadOptions,
) -> None:
    """Measure a model on new data, and pass or fail it.

    It exits with 3 unless every requirement is shown to hold. Only --max-shift can pass without a
    random sample of labels, of DATA's own images, that the model has not learnt from.

    \b
    bnc check field.safetensors photos/this-week --max-shift small
    bnc check field.safetensors photos/this-week --labels sample.csv --min-accuracy 0.9
    bnc check line.safetensors cells --min-recall defective=0.9 --group-by directory
    """
    from bnc.estimation.gate import Requirements
    from bnc.pipeline.checking import check_data
    from bnc.serialization import load_model

    recalls, precisions = o.parse_class_values(min_recall), o.parse_class_values(min_precision)
    requirements = Requirements(min_accuracy, recalls, precisions, max_shift)
    result = check_data(
        load_model(model, backbone),
        reading.apply_to(data),
        runtime.config,
        labels=labels,
        requirements=requirements,
        group_by=group_by,
        baseline=load_model(baseline) if baseline else None,
    ).check
    print(format_json(result.to_json()) if as_json else format_check(result))
    if result.gate and not result.gate.passed:
        raise Exit(_GATE_FAILED_STATUS)


def run_evaluate(
    model: o.ModelFile,
    data: Annotated[list[Path], o.declare_argument("LABELLED...", o.LABELLED_HELP)],
    labels: o.Labels = None,
    as_json: o.Json = False,
    backbone: o.MovedBackbone = None,
    *,
    runtime: o.RuntimeOptions,
    reading: o.ReadOptions,
) -> None:
    """Measure accuracy against labels, overall and by class.

    With --labels, only the rows that they name are scored. Labels that the model has learnt from
    are left out.

    \b
    bnc evaluate field.safetensors photos/field-labelled
    bnc evaluate field.safetensors sample.csv --json
    bnc evaluate field.safetensors field.npz --labels sample.csv
    """
    from bnc.pipeline.evaluation import evaluate_data
    from bnc.serialization import load_model

    loaded = load_model(model, backbone)
    result = evaluate_data(loaded, reading.apply_to(data), runtime.config, labels=labels)
    print(format_json(asdict(result)) if as_json else format_evaluation(result))


def run_suggest(
    model: o.ModelFile,
    data: o.Data,
    count: Annotated[int, Option("--count", "-n", metavar="COUNT", help="How many; try 50.")],
    output: Annotated[
        Path | None, o.declare_output("FILE", "A .csv or .tsv; else standard output.")
    ] = None,
    labels: o.Labels = None,
    random: Annotated[
        bool, Option("--random", help="Draw a uniform sample, for `bnc check` to measure on.")
    ] = False,
    class_name: Annotated[
        str | None,
        Option("--class", metavar="CLASS", help="Pick the images likeliest to be of this class."),
    ] = None,
    seed: o.ModelSeed = None,
    backbone: o.MovedBackbone = None,
    *,
    runtime: o.RuntimeOptions,
    reading: o.ReadOptions,
) -> None:
    """Pick the images most worth labelling, as a CSV to fill in.

    It leaves out those in --labels, and those that the model has learnt from.

    \b
    bnc suggest field.safetensors photos/field -n 20 -o labels.csv
    bnc suggest field.safetensors photos/field -n 100 --random -o sample.csv
    bnc suggest line.safetensors cells -n 30 --class defective -o defects.csv
    """
    from bnc.outputs import overwrite, tables
    from bnc.pipeline.suggestion import suggest_paths
    from bnc.serialization import load_model

    if output:
        o.check_not_input(output, *data, *labels or ())
        overwrite.check_output(output, "label form", tables.LABEL_SUFFIXES)
    loaded, source = load_model(model, backbone), reading.apply_to(data)
    paths = suggest_paths(
        loaded,
        source,
        count,
        runtime.config,
        labels=labels,
        random=random,
        class_name=class_name,
        seed=seed,
    )
    tables.write_labels(output, paths, [None] * len(paths))


def run_report(
    model: o.ModelFile,
    data: o.Data,
    output: Annotated[Path, o.declare_output("FILE", "The .html page to write.")],
    labels: o.Labels = None,
    group_by: Annotated[
        str | None, Option(metavar="COLUMN", help="A column, or `directory`, to show each group.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="MODEL", help="A model to compare with.")
    ] = None,
    backbone: o.MovedBackbone = None,
    *,
    runtime: o.RuntimeOptions,
    reading: o.ReadOptions,
) -> None:
    """Write a web page that shows whether it worked.

    \b
    bnc report field.safetensors photos/field -o report.html
    """
    from bnc.serialization import load_model
    from bnc.web.paths import Invocation
    from bnc.web.report import write_report

    options = [*reading.format_arguments(), *([f"--backbone={backbone}"] if backbone else [])]
    loaded, invocation = load_model(model, backbone), Invocation(model, data, options)
    write_report(
        loaded,
        reading.apply_to(data),
        output,
        runtime.config,
        invocation,
        labels=labels,
        group_by=group_by,
        baseline=load_model(baseline) if baseline else None,
    )
    logger.info("Wrote %s", output)


def run_embed(
    data: o.Data,
    output: Annotated[Path, o.declare_output("FILE", "The .npz or .parquet file to write.")],
    backbone: o.Backbone,
    ray: o.Ray = None,
    *,
    runtime: o.RuntimeOptions,
    reading: o.ReadOptions,
) -> None:
    """Save images' features, with paths and any labels.

    Every other command takes the file in place of the images.

    \b
    bnc embed photos/studio -o studio.npz
    bnc embed photos/field -o shards --ray local
    """
    from bnc.features.embedding import embed

    embed(reading.apply_to(data), output, backbone=backbone, ray=ray, **asdict(runtime))
    logger.info("Wrote %s", output)


def run_export(
    model: o.ModelFile,
    output: Annotated[
        Path, o.declare_output("FILE", "The .onnx file, or the checkpoint, to write.")
    ],
    checkpoint: Annotated[
        bool, Option("--checkpoint", help="Write an imported network back in its own format.")
    ] = False,
    precision: o.Precision = "auto",
    backbone: o.MovedBackbone = None,
) -> None:
    """Write one ONNX file, from pixels to probabilities, or a checkpoint.

    \b
    bnc export field.safetensors -o field.onnx
    bnc export adapted.safetensors -o adapted-checkpoint --checkpoint
    """
    from bnc.export import export_checkpoint, export_onnx
    from bnc.serialization import load_model

    if checkpoint:
        export_checkpoint(load_model(model, backbone), output)
    else:
        export_onnx(load_model(model, backbone), output, precision)
    logger.info("Wrote %s", output)
