"""Train a model on labelled data."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from bnc import inputs
from bnc._utils.logging import logger
from bnc.backbones import Backbone, BackboneSource, RuntimeConfig, Transform, infer_view_widths
from bnc.errors import BncError
from bnc.features import FeatureSet
from bnc.features.embedding import (
    check_backbone,
    embed_dataset,
    load_features,
    resolve_dataset_backbone,
)
from bnc.features.prompts import embed_class_names, embed_classes
from bnc.features.sampling import SamplingPlan
from bnc.inputs import ClassDescription, ClassSource, Dataset, DataSource, LabelSource
from bnc.inputs.names import (
    LABEL_NAMES,
    PATH_NAMES,
    format_truncated_list,
    match_classes,
    normalize_column_name,
)
from bnc.methods import DEFAULT_METHOD, get_method
from bnc.methods.base import SourceData
from bnc.model import Adaptation, Model, TrainingRecord, check_class_count
from bnc.pipeline.adaptation import adapt_model
from bnc.pipeline.target import compute_sample_size


def train_on_data(
    data: DataSource,
    training: TrainingRecord,
    backbone: BackboneSource | None,
    runtime: RuntimeConfig,
    *,
    y: ArrayLike | None = None,
    labels: LabelSource | None = None,
    target: DataSource | None = None,
    classes: ClassSource | None = None,
    preprocess: Transform | None = None,
) -> tuple[Model, Adaptation | None]:
    """Read and embed labelled data, train on it, and adapt to a target if there is one.

    Args:
        data: The source.
        training: The method, the seed and `use_names`.
        backbone: The backbone for images. Precomputed features name their own.
        runtime: The backbone's precision and device.
        y: A label for each row, in place of the data's own.
        labels: Labels that correct or add to those.
        target: Unlabelled data to adapt to.
        classes: Descriptions of the classes.
        preprocess: The transform of a backbone that is an `nn.Module`.

    Returns:
        The model, and the summary of its adaptation to `target`.
    """
    descriptions = None if classes is None else inputs.read_classes(classes)
    dataset = _read_source(data, y, labels)
    _check_request(training.method, dataset.labels, has_target=target is not None)
    if target is not None:
        target = inputs.read(inputs.set_feature_columns(target, dataset.columns), labelled=False)
        target = inputs.align_columns(target, dataset.columns)
    resolved = resolve_dataset_backbone(dataset, backbone, preprocess)
    widths = [x.features.shape[1] for x in (dataset, target) if x and x.features is not None]
    if resolved and set(resolved.view_widths[:1]) & set(widths):  # A file without inner views.
        resolved = resolved.drop_views()
    source, target_features = load_features(dataset, resolved, runtime), None
    if target is not None:
        check_backbone(target, resolved)
        class_count = len(np.unique(np.asarray(source.labels)))
        size = compute_sample_size(len(target.paths), class_count, training.method)
        embed = partial(embed_dataset, backbone=resolved, runtime=runtime)
        target_features = SamplingPlan(target, size, training.seed).embed_sample(embed)
    model = train_model(
        source,
        backbone=resolved,
        method=training.method,
        seed=training.seed,
        use_names=training.use_names,
        descriptions=descriptions,
        feature_columns=dataset.columns,
        target=target_features,
    )
    return (model, None) if target_features is None else adapt_model(model, target_features)


def train_model(
    source: FeatureSet,
    *,
    backbone: Backbone | None = None,
    method: str = DEFAULT_METHOD,
    seed: int = 0,
    use_names: bool = True,
    descriptions: Mapping[str, ClassDescription] | None = None,
    name_vectors: np.ndarray | None = None,
    feature_columns: Sequence[str] | None = None,
    target: FeatureSet | None = None,
) -> Model:
    """Train a model on labelled features.

    Args:
        source: The features, with their labels.
        backbone: The backbone that they come from, if known.
        method: The method to train for.
        seed: The random seed.
        use_names: Whether the backbone's text encoder may read the class names.
        descriptions: Descriptions of some classes, by name.
        name_vectors: The embedding of each class name, in sorted order, if there is no `backbone`.
        feature_columns: The names of the features.
        target: Unlabelled features, for a method that trains on them too.

    Returns:
        An unadapted model.

    Raises:
        BncError: If there is only one class, or `target` is missing or has another width.
    """
    _check_request(method, source.labels, has_target=target is not None)
    if target is not None and target.features.shape[1] != source.features.shape[1]:
        raise BncError(
            f"the target has {target.features.shape[1]} features, "
            f"but the source has {source.features.shape[1]}"
        )
    trainer, features = get_method(method), source.features
    target_features = None if target is None else target.features
    view_widths = backbone.view_widths if backbone else infer_view_widths(features)
    if view_widths and not trainer.uses_statistics:  # Such methods take the pooled output alone.
        pooled, view_widths = np.s_[:, : view_widths[0]], ()
        backbone, features = backbone and backbone.drop_views(), features[pooled]
        target_features = None if target is None else target.features[pooled]
    classes, class_indices = np.unique(np.asarray(source.labels), return_inverse=True)
    descriptions = _match_descriptions(descriptions or {}, classes)
    if backbone and use_names:
        name_vectors = embed_class_names(backbone, classes.tolist())
        if name_vectors is not None and descriptions:
            described = match_classes(list(descriptions), classes)
            name_vectors[described] = embed_classes(backbone, descriptions)
    data = SourceData(
        features, class_indices, len(classes), name_vectors, target_features, view_widths
    )
    statistics = get_method(DEFAULT_METHOD).train(data, seed)
    weights = None if trainer.uses_statistics else trainer.train(data, seed)
    return Model(
        classes=classes,
        backbone=backbone,
        head=trainer.build_head(weights or statistics),
        source=statistics,
        training=TrainingRecord(
            method=method,
            seed=seed,
            use_names=use_names,
            weights=weights,
            row_count=len(class_indices),
        ),
        descriptions=descriptions,
        feature_columns=feature_columns,
    )


def _read_source(data: DataSource, y: ArrayLike | None, labels: LabelSource | None) -> Dataset:
    if y is not None and hasattr(data, "columns") and not isinstance(data, Dataset):
        # With a separate `y`, a plain data frame's column `y` or `category` is a feature.
        names = {str(name): normalize_column_name(str(name)) for name in data.columns}
        is_plain = {"label", "features", *PATH_NAMES}.isdisjoint(names.values())
        features = [name for name, key in names.items() if is_plain and key in LABEL_NAMES]
        data = inputs.set_feature_columns(data, features)
    if labels is None:
        return inputs.read_with_labels(data, y)
    return inputs.read_with_corrections(data, y, labels)


def _check_request(method: str, labels: np.ndarray | None, *, has_target: bool) -> None:
    """Run before embedding, to fail early, and after it, since images may be unreadable."""
    if get_method(method).needs_target and not has_target:
        raise BncError(f"the method {method} trains on the target too: give it with --target")
    if len(classes := np.unique(np.asarray(labels))) < 2:
        raise BncError(
            f"training needs two classes or more, but the data has one class: {classes[0]!s:.100}"
        )
    check_class_count(len(classes))


def _match_descriptions(
    descriptions: Mapping[str, ClassDescription], classes: np.ndarray
) -> dict[str, ClassDescription]:
    """Return the non-empty descriptions under the names in `classes`."""
    indices = dict(zip(descriptions, match_classes(list(descriptions), classes), strict=True))
    if absent := [name for name, index in indices.items() if index < 0]:
        logger.warning(
            "the source has no images of %s: add them with `adapt --classes`",
            format_truncated_list(absent),
        )
    return {
        str(classes[index]): descriptions[name]
        for name, index in indices.items()
        if index >= 0 and any(descriptions[name])
    }
