"""The library's facade: a scikit-learn estimator over the jobs in `bnc.pipeline`."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from bnc import export, serialization
from bnc._utils.files import PathLike
from bnc.backbones import (
    CATALOGUE,
    DEFAULT_BACKBONE,
    BackboneSource,
    RuntimeConfig,
    Transform,
    resolve_backbone,
)
from bnc.backbones.checkpoint import read_checkpoint
from bnc.backbones.preprocessing import PreprocessingOptions
from bnc.estimation.accuracy import Estimate
from bnc.estimation.gate import Check, Requirements
from bnc.estimation.metrics import Evaluation
from bnc.inputs import ClassSource, DataSource, Label, LabelSource, read_classes
from bnc.inputs.class_prior import PriorSource
from bnc.inputs.predictions import read_predictions
from bnc.methods import DEFAULT_METHOD
from bnc.model import Adaptation, Model, OperatingPoint, TrainingRecord
from bnc.pipeline import calibration, checking, evaluation, importers, prediction, suggestion
from bnc.pipeline.importers import LinearClassifier
from bnc.pipeline.training import train_on_data
from bnc.pipeline.transfer import adapt_to_data
from bnc.pipeline.zero_shot import import_names

if TYPE_CHECKING:
    from torch import nn

type RandomState = int | np.random.RandomState | None


class Classifier(ClassifierMixin, BaseEstimator):
    """An image classifier that adapts to a new domain from unlabelled images.

    Every `X` is any form of data in docs/data.md. After training, `classes_` holds the labels in
    the order of `predict_proba`'s columns. On the result of `adapt`, `adaptation_` holds an
    `Adaptation`, with the accuracy estimate.

    Args:
        backbone: A name from `bnc backbones`, a timm name, a directory of weights, or an
            `nn.Module`. Unused when training on features.
        method: "auto", "bnc", "cotrained", "no-bn", "shot", "logistic" or "none".
        random_state: The seed.
        preprocess: The transform from a PIL image to a tensor, for an `nn.Module`.
        use_names: Whether a text encoder may read the class names.
        precision: "auto" is half precision on a GPU and int8 on a CPU, except that an imported
            checkpoint or an `nn.Module` stays in fp32. "fp32" is the reference.
        device: "auto", "cpu", "cuda" or "mps".
    """

    def __init__(
        self,
        backbone: BackboneSource | None = DEFAULT_BACKBONE,
        method: str = DEFAULT_METHOD,
        random_state: RandomState = 0,
        *,
        preprocess: Transform | None = None,  # scikit-learn reserves the name `transform`.
        use_names: bool = True,
        precision: str = "auto",
        device: str = "auto",
    ) -> None:
        self.backbone = backbone
        self.method = method
        self.random_state = random_state
        self.preprocess = preprocess
        self.use_names = use_names
        self.precision = precision
        self.device = device

    @classmethod
    def from_linear(
        cls,
        linear: LinearClassifier,
        classes: Sequence[Label] | None = None,
        *,
        backbone: BackboneSource | None = None,
        preprocess: Transform | None = None,
        random_state: RandomState = 0,
        use_names: bool = True,
        precision: str = "auto",
        device: str = "auto",
    ) -> Self:
        """Wrap a trained linear classifier, so that it can adapt without its source data.

        Args:
            linear: An `nn.Linear`, a scikit-learn linear model or `(weight, bias)`. It is copied.
            classes: The label of each output. By default its `classes_`, or numbers from 0.
            backbone: The network that feeds it. Without one, the result takes features.
            preprocess: The transform of a backbone that is an `nn.Module`.
            random_state: The seed.
            use_names: Whether a text encoder may read the class names.
            precision: As for `Classifier`.
            device: As for `Classifier`.

        Returns:
            A classifier that predicts as `linear` does.

        Raises:
            BncError: If `linear` is not a finite linear classifier, or `classes` does not fit it.
        """
        resolved = None if backbone is None else resolve_backbone(backbone, preprocess)
        training = TrainingRecord(seed=_to_seed(random_state), use_names=use_names, date=None)
        model = importers.import_linear(linear, classes, resolved, training)
        return cls._wrap_model(model, backbone, preprocess, precision, device)

    @classmethod
    def from_names(
        cls,
        classes: ClassSource,
        *,
        backbone: BackboneSource = DEFAULT_BACKBONE,
        random_state: RandomState = 0,
        precision: str = "auto",
        device: str = "auto",
    ) -> Self:
        """Build a zero-shot classifier from class names alone.

        Args:
            classes: A list of names, a mapping from name to description, or a file.
            backbone: A backbone with a text encoder.
            random_state: The seed.
            precision: As for `Classifier`.
            device: As for `Classifier`.

        Returns:
            The classifier.

        Raises:
            BncError: If `classes` cannot be read, or the backbone has no text encoder.
        """
        listed = read_classes(classes)
        model = import_names(listed, resolve_backbone(backbone), _to_seed(random_state))
        return cls._wrap_model(model, backbone, None, precision, device)

    @classmethod
    def from_pretrained(
        cls,
        classifier: PathLike | nn.Module,
        classes: ClassSource | None = None,
        *,
        architecture: str | None = None,
        image_size: int | None = None,
        crop_size: int | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        interpolation: str | None = None,
        preprocess: Transform | None = None,
        random_state: RandomState = 0,
        use_names: bool = True,
        precision: str = "auto",
        device: str = "auto",
    ) -> Self:
        """Import a whole network.

        The preprocessing options override what the classifier records. One that records nothing
        needs `image_size`, `mean` and `std`.

        Args:
            classifier: The file of a state dict, a Lightning checkpoint or an ONNX graph; a timm
                or transformers classifier's hub name or directory; or an `nn.Module`, which is
                copied.
            classes: A name for each output, or a selection of the network's own names.
            architecture: For a state dict or a Lightning checkpoint: a timm name, or
                "torchvision/NAME".
            image_size: Resize to a square of this side or, with `crop_size`, resize the shorter
                side to it.
            crop_size: The side of the centre crop.
            mean: One value, or one per channel, to subtract from pixels in [0, 1].
            std: One value, or one per channel, to divide by.
            interpolation: A Pillow filter, such as "bicubic". Where none is recorded, "bilinear".
            preprocess: The transform from a PIL image to a tensor, for an `nn.Module`.
            random_state: The seed.
            use_names: Whether a text encoder may read the class names.
            precision: As for `Classifier`.
            device: As for `Classifier`.

        Returns:
            A classifier that predicts as the network does.

        Raises:
            BncError: If the network cannot be loaded, or its logits are not from a linear layer.
        """
        listed = None if classes is None else read_classes(classes)
        options = PreprocessingOptions(image_size, crop_size, mean, std, interpolation)
        checkpoint = read_checkpoint(classifier, preprocess, architecture, options)
        training = TrainingRecord(seed=_to_seed(random_state), use_names=use_names)
        model = importers.import_checkpoint(checkpoint, listed, training)
        return cls._wrap_model(model, checkpoint.backbone, preprocess, precision, device)

    @classmethod
    def from_predictions(
        cls,
        table: DataSource,
        classes: ClassSource | None = None,
        *,
        mixed: bool = False,
        backbone: BackboneSource = DEFAULT_BACKBONE,
        preprocess: Transform | None = None,
        random_state: RandomState = 0,
        use_names: bool = True,
        precision: str = "auto",
        device: str = "auto",
    ) -> Self:
        """Learn from any classifier's predictions for the target's images.

        Args:
            table: A file or data frame of paths, with labels or probabilities.
            classes: All the classes, optionally with descriptions.
            mixed: As for `adapt`.
            backbone: The backbone of the result.
            preprocess: The transform of a backbone that is an `nn.Module`.
            random_state: The seed.
            use_names: Whether a text encoder may read the class names.
            precision: As for `Classifier`.
            device: As for `Classifier`.

        Returns:
            A student of those predictions.

        Raises:
            BncError: If the table cannot be read, or names only one class.
        """
        listed = None if classes is None else read_classes(classes)
        model = importers.import_predictions(
            read_predictions(table, listed),
            listed,
            resolve_backbone(backbone, preprocess),
            TrainingRecord(seed=_to_seed(random_state), use_names=use_names),
            RuntimeConfig(precision, device),
            is_mixed=mixed,
        )
        return cls._wrap_model(model, backbone, preprocess, precision, device)

    @classmethod
    def load(
        cls,
        file: PathLike,
        *,
        backbone: BackboneSource | None = None,
        preprocess: Transform | None = None,
        precision: str = "auto",
        device: str = "auto",
    ) -> Self:
        """Open a model file. Also available as `bnc.load`.

        Args:
            file: A file from `save` or from the command, of any released format.
            backbone: The model's backbone, if it is an `nn.Module` or its weights have moved.
            preprocess: The transform of an `nn.Module`.
            precision: As for `Classifier`.
            device: As for `Classifier`.

        Returns:
            The saved classifier.

        Raises:
            BncError: If the file is not an intact model file, or `backbone` has other weights.
        """
        model = serialization.load_model(file, backbone, preprocess)
        if backbone is None and model.backbone:
            names = {entry.backbone: name for name, entry in CATALOGUE.items()}
            backbone = names.get(model.backbone, model.backbone)
        return cls._wrap_model(model, backbone, preprocess, precision, device)

    def fit(
        self,
        X: DataSource,
        y: ArrayLike | None = None,
        *,
        labels: LabelSource | None = None,
        target: DataSource | None = None,
        classes: ClassSource | None = None,
    ) -> Self:
        """Train on labelled images or features.

        Args:
            X: The source data.
            y: A label for each row. By default, the data's own.
            labels: As for `adapt`: corrections, and labelled images from elsewhere.
            target: Unlabelled data to adapt to after training.
            classes: As for `from_names`: descriptions for a backbone with a text encoder.

        Returns:
            This classifier.

        Raises:
            BncError: If the data cannot be read, or has fewer than two classes.
        """
        seed = _to_seed(self.random_state)
        model, adaptation = train_on_data(
            X,
            TrainingRecord(method=self.method, seed=seed, use_names=self.use_names),
            self.backbone,
            self._runtime,
            y=y,
            labels=labels,
            target=target,
            classes=classes,
            preprocess=self.preprocess,
        )
        return self._set_model(model, adaptation)

    def adapt(
        self,
        X: DataSource,
        *,
        method: str | None = None,
        labels: LabelSource | None = None,
        unknown: bool = False,
        classes: ClassSource | None = None,
        backbone: BackboneSource | None = None,
        preprocess: Transform | None = None,
        class_prior: PriorSource | None = None,
        mixed: bool = False,
        random_state: RandomState = None,
    ) -> Self:
        """Adapt to a new domain.

        Args:
            X: The target data. Its own labels are never read.
            method: By default, the method that the classifier was trained for.
            labels: The classes of a few rows: a table, a mapping from path or row index, or a list
                of those, in which later ones correct earlier ones. They may name images outside
                `X`, and new classes. The result remembers them.
            unknown: Whether rows of no known class get the label "unknown". The result keeps this.
            classes: As for `from_names`: the classes to keep or add.
            backbone: The backbone that the result runs on. By default, the current one.
            preprocess: The transform of a backbone that is an `nn.Module`.
            class_prior: The approximate share of every class in `X`, in any unit: a mapping, or a
                table with the columns `label` and `share`. It applies to this call only.
            mixed: Whether `X` holds all the classes in similar numbers: the uniform `class_prior`.
            random_state: The seed. By default, the classifier's.

        Returns:
            A new classifier, whose `adaptation_` says what was done. This one is unchanged.

        Raises:
            BncError: If the data or labels cannot be read, or `method` does not support an option.
        """
        model, adaptation = adapt_to_data(
            self._model,
            X,
            self._runtime,
            method=method,
            labels=labels,
            unknown=unknown,
            classes=classes,
            backbone=backbone,
            preprocess=preprocess,
            class_prior=class_prior,
            mixed=mixed,
            seed=None if random_state is None else _to_seed(random_state),
        )
        adapted = copy.copy(self)
        if backbone is not None:
            adapted.backbone, adapted.preprocess = backbone, preprocess
        return adapted._set_model(model, adaptation)

    def predict(self, X: DataSource) -> np.ndarray:
        """Classify each row.

        Args:
            X: The data.

        Returns:
            A label for each row, or None if its image is unreadable.

        Raises:
            BncError: If the data cannot be read, or its features do not fit the classifier.
        """
        model, dataset = prediction.read_unlabelled(self._model, X)
        target = model.embed(dataset, self._runtime)
        return target.expand_rows(self.classes_[model.head.predict(target.features)], None)

    def predict_proba(self, X: DataSource) -> np.ndarray:
        """Compute class probabilities.

        Args:
            X: The data.

        Returns:
            Shape `(row_count, len(classes_))`. The row of an unreadable image is NaN.

        Raises:
            BncError: If the data cannot be read, or its features do not fit the classifier.
        """
        model, dataset = prediction.read_unlabelled(self._model, X)
        target = model.embed(dataset, self._runtime)
        return target.compute_probabilities(model.head)

    def write_predictions(
        self,
        X: DataSource,
        file: PathLike | None = None,
        *,
        top_k: int = 1,
        min_confidence: float | None = None,
        sort_into: PathLike | None = None,
        copy: bool = False,
        ray: str | None = None,
    ) -> None:
        """Write the table of `path,label,confidence` that `bnc predict` writes.

        Args:
            X: The data.
            file: A .csv, .tsv, .jsonl or .parquet file; a directory with `ray`; or None for
                standard output.
            top_k: The number of classes in each row.
            min_confidence: If given, the threshold of a column `accepted`.
            sort_into: A directory in which to link each image under its label.
            copy: Whether `sort_into` gets copies in place of links.
            ray: The address of a Ray cluster, or "local".

        Raises:
            BncError: If no image is readable, or `file` holds another kind of file.
        """
        prediction.write_predictions(
            self._model,
            X,
            file,
            self._runtime,
            top_k=top_k,
            min_confidence=min_confidence,
            sort_into=sort_into,
            copy=copy,
            ray=ray,
        )

    def evaluate(
        self, X: DataSource, y: ArrayLike | None = None, *, labels: LabelSource | None = None
    ) -> Evaluation:
        """Measure accuracy against the labels that the classifier has not learnt from.

        Args:
            X: The data.
            y: A label for each row. By default, the data's own.
            labels: As for `adapt`. Only the rows that it names are scored.

        Returns:
            The accuracy, overall and by class, and the commonest confusions.

        Raises:
            BncError: If there are no labels, or none names a class.
        """
        return evaluation.evaluate_data(self._model, X, self._runtime, y=y, labels=labels)

    def score(
        self, X: DataSource, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute the accuracy.

        Args:
            X: The data.
            y: A label for each row. By default, the data's own.
            sample_weight: A weight for each row.

        Returns:
            The fraction of readable rows that are classified correctly.

        Raises:
            BncError: If there are no labels.
        """
        return evaluation.score_data(
            self._model, X, self._runtime, y=y, sample_weight=sample_weight
        )

    def estimate(self, X: DataSource) -> Estimate:
        """Estimate the accuracy without labels.

        Args:
            X: The data. Its own labels are never read.

        Returns:
            The expected accuracy, with a 90% interval.

        Raises:
            BncError: If the data cannot be read.
        """
        return checking.estimate_data(self._model, X, self._runtime)

    def check(
        self,
        X: DataSource,
        *,
        labels: LabelSource | None = None,
        min_accuracy: float | None = None,
        min_recall: Mapping[Label, float] | None = None,
        min_precision: Mapping[Label, float] | None = None,
        max_shift: str | None = None,
        group_by: str | None = None,
        baseline: Classifier | PathLike | None = None,
    ) -> Check:
        """Measure the classifier on new data, and pass or fail it.

        If the labels are a random sample of `X`, it passes a false requirement in at most 5% of
        samples. Labels that it has learnt from, and those of images outside `X`, are left out.

        Args:
            X: The data, whose own labels are used.
            labels: As for `adapt`. They correct or add to the data's own.
            min_accuracy: The accuracy to require, in [0, 1].
            min_recall: By class, the fraction of its images that must be found.
            min_precision: By class, the fraction of its predictions that must be correct.
            max_shift: "none", "small" or "moderate". It needs no labels.
            group_by: A column of the table, or "directory" for the first directory below `X`.
                Every group must meet every requirement.
            baseline: A classifier or model file, against which a loss of 2 points must be excluded.

        Returns:
            The accuracy and each class's figures, the shift, and with any requirement a `gate`.

        Raises:
            BncError: If the data or labels cannot be read, the labels are unedited predictions, or
                a requirement is invalid.
        """
        recalls, precisions = (
            {str(label): value for label, value in (given or {}).items()}
            for given in (min_recall, min_precision)
        )
        return checking.check_data(
            self._model,
            X,
            self._runtime,
            labels=labels,
            requirements=Requirements(min_accuracy, recalls, precisions, max_shift),
            group_by=group_by,
            baseline=_load_baseline(baseline),
        ).check

    def calibrate(
        self,
        X: DataSource,
        *,
        labels: LabelSource | None = None,
        min_recall: Mapping[Label, float] | None = None,
        min_precision: Mapping[Label, float] | None = None,
        miss_cost: Mapping[Label, float] | None = None,
    ) -> Self:
        """Set how readily one class is predicted. Give exactly one class and one objective.

        If the labels are a random sample of `X`, a required recall or precision holds with 95%
        confidence on images like it. `adapt` discards the result.

        Args:
            X: The data.
            labels: As for `adapt`. Only these are used. By default, the data's own.
            min_recall: The class, and the fraction of its images that must be found.
            min_precision: The class, and the fraction of its predictions that must be correct.
            miss_cost: The class, and the number of false alarms that missing it costs.

        Returns:
            A new classifier, whose `operating_point_` says what was set. This one is unchanged.

        Raises:
            BncError: If the labels are too few to show the requirement, or cannot be read.
        """
        objective = calibration.select_objective(min_recall, min_precision, miss_cost)
        model = calibration.calibrate_data(self._model, X, objective, self._runtime, labels)
        return copy.copy(self)._set_model(model)

    def suggest(
        self,
        X: DataSource,
        n: int,
        *,
        labels: LabelSource | None = None,
        random: bool = False,
        class_: Label | None = None,
        random_state: RandomState = None,
    ) -> list[str]:
        """Choose the rows to label, among those that the classifier has not learnt from.

        Args:
            X: The data.
            n: The maximum number of rows.
            labels: As for `adapt`: rows to leave out.
            random: Whether to draw a uniform sample, for `check`, in place of informative rows.
            class_: A class whose likeliest rows to choose in their place, as `--class` does.
            random_state: The seed. By default, the classifier's.

        Returns:
            The rows' paths, most informative first.

        Raises:
            BncError: If the data cannot be read, or `n` is under 1.
        """
        seed = None if random_state is None else _to_seed(random_state)
        return suggestion.suggest_paths(
            self._model,
            X,
            n,
            self._runtime,
            labels=labels,
            random=random,
            class_name=class_,
            seed=seed,
        )

    def report(
        self,
        X: DataSource,
        file: PathLike,
        *,
        labels: LabelSource | None = None,
        group_by: str | None = None,
        baseline: Classifier | PathLike | None = None,
    ) -> None:
        """Write a self-contained HTML page on how the classifier does on some data.

        Args:
            X: The data, whose own labels are used if it has any.
            file: An .html file.
            labels: As for `check`.
            group_by: As for `check`.
            baseline: As for `check`.

        Raises:
            BncError: If the data cannot be read, or `file` holds another kind of file.
        """
        from bnc.web.report import write_report

        write_report(
            self._model,
            X,
            file,
            self._runtime,
            labels=labels,
            group_by=group_by,
            baseline=_load_baseline(baseline),
        )

    def save(self, file: PathLike) -> None:
        """Write a model file, which `bnc.load` and the command open.

        Args:
            file: A .safetensors file.

        Raises:
            BncError: If `file` cannot be written, or holds another kind of file.
        """
        serialization.save_model(self._model, file)

    def export(self, file: PathLike, *, checkpoint: bool = False) -> None:
        """Write the classifier in a form that runs without this package.

        Args:
            file: An .onnx file, from pixels or features to probabilities.
            checkpoint: Whether to write an imported network in its own format: a file if it came
                from one, and otherwise a directory.

        Raises:
            BncError: If `file` holds something else, or there is no imported network.
        """
        if checkpoint:
            export.export_checkpoint(self._model, file)
        else:
            export.export_onnx(self._model, file, self.precision)

    def to_module(self) -> nn.Module:
        """Rebuild an imported network with its adapted statistics and last layer.

        Returns:
            A new module.

        Raises:
            BncError: If the classifier does not run on a network from `from_pretrained`.
        """
        return export.build_module(self._model)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the features, for a classifier that was trained on a table."""
        if not self._model.feature_columns:
            raise AttributeError("the features had no names")
        return np.array(self._model.feature_columns, object)

    @property
    def operating_point_(self) -> OperatingPoint | None:
        """What `calibrate` set, if anything."""
        return self._model.operating_point

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def _model(self) -> Model:
        check_is_fitted(self, "model_")
        return self.model_

    @property
    def _runtime(self) -> RuntimeConfig:
        return RuntimeConfig(self.precision, self.device)

    @classmethod
    def _wrap_model(
        cls,
        model: Model,
        backbone: BackboneSource | None,
        preprocess: Transform | None,
        precision: str,
        device: str,
    ) -> Self:
        return cls(
            backbone,
            model.training.method,
            model.training.seed,
            preprocess=preprocess,
            use_names=model.training.use_names,
            precision=precision,
            device=device,
        )._set_model(model)

    def _set_model(self, model: Model, adaptation: Adaptation | None = None) -> Self:
        self.model_ = model
        self.classes_ = model.typed_labels
        self.n_features_in_ = model.head.feature_count
        self.__dict__.pop("adaptation_", None)
        if adaptation:
            self.adaptation_ = adaptation
        return self


load = Classifier.load


def _to_seed(random_state: RandomState) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31))


def _load_baseline(baseline: Classifier | PathLike | None) -> Model | None:
    if isinstance(baseline, Classifier):
        return baseline._model
    return None if baseline is None else serialization.load_model(baseline)
