"""Write the report: one HTML file that needs no network and no other file."""

import base64
import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from bnc._utils.files import PathLike, encode_utf8
from bnc._utils.logging import logger, track_progress
from bnc._utils.runtime import count_available_cores, open_thread_pool
from bnc.backbones import RuntimeConfig
from bnc.errors import BncError
from bnc.history import compute_row_fingerprint
from bnc.inputs import Data, Dataset, DataSource, LabelSource, to_data
from bnc.inputs.images import ImageItem, UnreadableImageError, open_image
from bnc.inputs.label_records import Fingerprint, match_records, read_records
from bnc.inputs.tables import FORMULA_PATTERN
from bnc.methods import get_method
from bnc.model import Model
from bnc.outputs.overwrite import check_output, write_output
from bnc.pipeline.checking import check_data
from bnc.pipeline.evidence import OwnPredictionsError
from bnc.pipeline.labels import list_entry_labels
from bnc.pipeline.suggestion import suggest_rows
from bnc.pipeline.transfer import predict_unadapted
from bnc.web.content import ReportContent
from bnc.web.paths import Invocation
from bnc.web.quality import compute_recall_curve
from bnc.web.rendering import encode_image, load_assets, render_template
from bnc.web.sections import Sections, build_sections, project_features

_MAX_IMAGE_SIDE = 800
_IMAGE_BUDGET_BYTES = 5_400_000  # 7.2 MB in Base64, of the page's limit of 10 MB.
_PIXELS_PER_BYTE = 12  # Typical of a photograph, so that the first size tried usually fits.


def write_report(
    model: Model,
    data: DataSource,
    path: PathLike,
    runtime: RuntimeConfig,
    invocation: Invocation | None = None,
    *,
    labels: LabelSource | None = None,
    group_by: str | None = None,
    baseline: Model | None = None,
) -> None:
    """Write a report on how a model performs on a data set.

    Args:
        model: The model, adapted or not.
        data: Images or features. Any labels of its own measure the accuracy.
        path: The .html file to write.
        runtime: The precision and device for embedding.
        invocation: The command-line arguments. Without them, the page shows Python calls.
        labels: Labels that correct or add to the data's own.
        group_by: A column of the data's table, or "directory".
        baseline: A model to compare with.

    Raises:
        OwnPredictionsError: If `labels` are unedited predictions.
    """
    check_output(path, "report", (".html", ".htm"))
    get_method(model.training.method)  # Report a missing extra before embedding.
    run_check = partial(
        check_data, model, to_data(data), runtime, group_by=group_by, baseline=baseline
    )
    try:
        check, target, class_indices = run_check(labels=labels)
    except OwnPredictionsError as error:
        if labels is not None:
            raise
        logger.warning("the page leaves out the labels, since %s", error)
        check, target, class_indices = run_check(use_own_labels=False)
    unadapted = predict_unadapted(model, target, runtime) if model.adaptation else None
    suggestion_count = int(np.clip(2 * len(model.classes), 12, 60))
    suggested_rows = suggest_rows(model, target, suggestion_count, model.training.seed)
    curve = compute_recall_curve(model, target, class_indices, check)
    content = ReportContent(
        model,
        target,
        check.estimate,
        unadapted,
        suggested_rows,
        invocation or Invocation(),
        check=check,
        curve=curve,
    )
    html = render_report(content)
    with write_output(path, "report") as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")


def render_report(content: ReportContent) -> str:
    """Render the report, with its images inline.

    Args:
        content: The page's content.

    Returns:
        An HTML document of under 10 MB.
    """
    sections, paths = build_sections(content), content.path_formatter
    budgets = _allocate_image_bytes(content, sections)
    image_urls = _encode_images(content.images, budgets) if content.images else {}
    thumbnail_rows = set(_list_thumbnail_rows(content, sections))
    viewer_urls = {row: url for row, url in image_urls.items() if row not in thumbnail_rows}
    options = ["--labels", "labels.csv"]
    if content.method != "auto":  # No other method accepts labels.
        options += ["--method", "auto"]
    if content.model.detects_unknown:
        options.append("--unknown")
    variables = {
        "assets": load_assets("report"),
        "sections": sections,
        "projection": project_features(content.target),
        "get_image_url": image_urls.get,
        "payload": _build_payload(content, list(budgets)) | {"images": viewer_urls},
        "adapt_command": paths.format_adapt_command("adapted"),
        "labels_command": paths.format_adapt_command("labelled", options),
    }
    return render_template("report.html", content, variables)


def _list_thumbnail_rows(content: ReportContent, sections: Sections) -> list[int]:
    """Return the row of each thumbnail, with repeats."""
    examples = [row for summary in sections.classes for row in summary.example_rows]
    galleries = sections.changed_rows + sections.uncertain_rows + sections.misclassified_rows
    return [*examples, *galleries, *content.suggested_rows]


def _allocate_image_bytes(content: ReportContent, sections: Sections) -> dict[int, int]:
    """Return the byte budget of each shown row. Rows that are inspected closely get more."""
    thumbnails = _list_thumbnail_rows(content, sections)
    viewer_only = {row for rows in sections.pair_rows.values() for row in rows} - set(thumbnails)
    galleries = sections.changed_rows + sections.uncertain_rows + sections.misclassified_rows
    weights = dict.fromkeys([*thumbnails, *viewer_only], 1) | dict.fromkeys(galleries, 2)
    weights |= dict.fromkeys(content.suggested_rows, 5)
    # The page repeats a row's data URL at each thumbnail.
    total_weight = sum(weights[row] for row in [*thumbnails, *viewer_only])
    return {row: _IMAGE_BUDGET_BYTES // total_weight * weights[row] for row in sorted(weights)}


def _encode_images(images: Sequence[ImageItem], budgets: dict[int, int]) -> dict[int, str | None]:
    urls, thread_count = {}, count_available_cores()
    with (
        track_progress("Encoding images", len(budgets), "images") as advance,
        open_thread_pool(thread_count) as pool,
    ):
        results = pool.map(_encode_data_url, [images[row] for row in budgets], budgets.values())
        for row, url in zip(budgets, results, strict=True):
            urls[row] = url
            advance(1)
    return urls


def _encode_data_url(source: ImageItem, max_bytes: int) -> str | None:
    """Return the image as WebP, downscaled to fit `max_bytes`; None if it is unreadable."""
    side = min(_MAX_IMAGE_SIDE, int((_PIXELS_PER_BYTE * max_bytes) ** 0.5))
    try:
        image = open_image(source, min_side=side)
    except UnreadableImageError as error:  # The file changed after it was embedded.
        logger.warning("cannot include the image %s in the report: %s", source, error)
        return None
    while len(webp := encode_image(image, side, "WEBP", quality=60)) > max_bytes and side > 16:
        side = int(0.95 * max(image.size) * (max_bytes / len(webp)) ** 0.5)
    return f"data:image/webp;base64,{base64.b64encode(webp).decode()}"


def _build_payload(content: ReportContent, rows: list[int]) -> dict[str, object]:
    """Return the JSON that report.js reads."""
    model, target = content.model, content.target
    predictions = {row: content.describe_prediction(row) for row in rows}
    fingerprints = (Fingerprint(*pair) for pair in model.history.fingerprints[:, 1:].tolist())
    names = list_entry_labels(model)
    learnt = dict(zip(map(str, fingerprints), names, strict=True))
    entries = model.history.find_rows(target, rows)
    for row, prediction in predictions.items():
        prediction["fingerprint"] = fingerprint = str(compute_row_fingerprint(target, row))
        learnt |= {fingerprint: names[entries[row]]} if row in entries else {}
    return {
        "storageKey": _compute_storage_key(content),
        "classes": content.output_names.tolist(),
        "predictions": predictions,
        "suggestedRows": list(content.suggested_rows),
        "learntLabels": learnt,
        "savedRecords": _read_saved_records(content),
        "formulaPattern": "^" + FORMULA_PATTERN.pattern.replace(r"\Z", "$"),
    }


def _compute_storage_key(content: ReportContent) -> str:
    """Reports share their answers if they have the same source classes and data location."""
    model, paths = content.model, content.target.paths
    locations = content.invocation.data or [os.path.commonprefix(list(paths)).rpartition(os.sep)[0]]  # noqa: RUF071
    parts = [*model.classes[: model.source.class_count], *sorted(map(os.path.realpath, locations))]
    if paths[0].isdigit():  # Row indices do not locate the data.
        parts.append(compute_row_fingerprint(content.target, 0))
    return f"bnc labels {hashlib.sha256(encode_utf8(repr(list(map(str, parts))))).hexdigest()[:24]}"


def _read_saved_records(content: ReportContent) -> dict[str, object]:
    """Read the labels.csv that an earlier report saved, so that the next one keeps its edits."""
    file, target = content.path_formatter.base_directory / "labels.csv", content.target
    saved: dict[str, object] = {}
    with suppress(BncError):  # It is missing, or is another table.
        features = None if target.images else target.features
        dataset = Dataset(target.paths, images=target.images, features=features)
        records = [x for x in read_records(str(file), Data()) or () if not x.is_blank]
        for record, row in match_records(records, dataset, file):
            if isinstance(row, int):
                saved[str(compute_row_fingerprint(target, row))] = {
                    "path": content.format_path(row),
                    "label": record.label,
                    "history": record.extend_history(record.label).history,
                    "isSaved": True,
                }
    return saved
