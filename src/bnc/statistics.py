"""A linear classifier with summary statistics of its data, from which a shift is measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from bnc._utils import arrays
from bnc._utils.arrays import center_logits, compute_mean_top_logit, compute_rms, iterate_blocks
from bnc._utils.linalg import compute_principal_axes, solve_simplex_least_squares
from bnc.head import Head, Layer

type ShiftLevel = Literal["none", "small", "moderate", "large"]

# These define what the stored statistics and a reported shift mean, so they are not configurable.
MIN_ROW_COUNT = 4
"""No statistic is computed from fewer rows."""
SHIFT_SCALE = 0.05
"""The shift at which the target and the source get equal weight."""
_PRIOR_WEIGHT = 0.5
"""Halfway between the source's class prior and a uniform one, since a target may have either."""
_DEFAULT_SHIFT = 0.5
"""The shift that is assumed for a classifier without class means."""
_WITHIN_CLASS_FRACTION = 0.3
"""The minimum fraction of a target's variance that is assumed to lie within its classes."""
_LOGIT_CONTRACTION = 0.6
"""The typical ratio of the distances between the classes' mean logits, after and before a shift."""


@dataclass(frozen=True)
class OutlierConfig:
    """Thresholds for outlying rows and for out-of-distribution data.

    A row's excess distance is its squared distance from the nearest class mean, minus the
    source's within-class variance, in units of the source's total variance.

    Attributes:
        distance_ratio: An outlier's squared distance exceeds this multiple of the median, and
            its excess distance exceeds 1.
        max_excess: Data whose median excess distance is larger is out of distribution.
        max_excess_if_weak: The same, for data whose logits are weak.
        weak_logit_ratio: Weak logits have a mean top logit below this fraction of the source's.
        weak_centered_logit_ratio: They are also below this fraction once each class's mean logit
            is subtracted.
    """

    distance_ratio: float = 2
    max_excess: float = 4.5
    max_excess_if_weak: float = 0.65
    weak_logit_ratio: float = 0.5
    weak_centered_logit_ratio: float = 0.2


OUTLIER_CONFIG = OutlierConfig()


@dataclass(frozen=True)
class DomainStatistics:
    """A linear classifier and its data's statistics. Those that are unknown are empty or NaN.

    The field names are keys of the model file. In the methods, `inputs` is a result of
    `prepare_inputs`, with shape `(row_count, feature_count)`.

    Attributes:
        weight: Shape `(feature_count, class_count)`.
        bias: Shape `(class_count,)`. With `weight`, it gives log-likelihoods, without the prior.
        normalise: Whether features are first scaled to unit length.
        class_means: Shape `(class_count, feature_count)`.
        variance: The mean squared distance of a row from its class mean.
        class_prior: Shape `(class_count,)`.
        variance_per_axis: The part of `variance` along one of `axes`, on average.
        view_widths: For features that join several views of equal norm, the width of each. The
            other statistics then describe the first view, or all of them, each at unit length.
        inner_weight: The weights of a classifier for each view after the first, stacked.
        view_top_logits: The calibrated mean top logit of each view's classifier on the source.
    """

    weight: np.ndarray
    bias: np.ndarray
    normalise: bool = False
    class_means: np.ndarray = field(default_factory=lambda: np.empty((0, 0), "f4"))
    variance: float = np.nan
    class_prior: np.ndarray = field(default_factory=lambda: np.empty(0, "f4"))
    variance_per_axis: float = np.nan
    view_widths: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    inner_weight: np.ndarray = field(default_factory=lambda: np.empty((0, 0), "f4"))
    view_top_logits: np.ndarray = field(default_factory=lambda: np.empty(0, "f4"))

    @property
    def feature_count(self) -> int:
        """The width of the features, with all their views."""
        return int(self.view_widths.sum()) or len(self.weight)

    @property
    def class_count(self) -> int:
        """The number of logits."""
        return len(self.bias)

    @property
    def has_class_means(self) -> bool:
        """False for a classifier that was imported without its training data."""
        return bool(self.class_means.size)

    @property
    def uniform_prior(self) -> np.ndarray:
        """Equal class probabilities."""
        return np.full(self.class_count, 1 / self.class_count, "f4")

    @property
    def prior(self) -> np.ndarray:
        """`class_prior`, or the uniform prior if that is unknown."""
        return self.class_prior if self.class_prior.size else self.uniform_prior

    @property
    def prior_logits(self) -> np.ndarray:
        """The logit adjustment that the unadapted classifier makes for `prior`."""
        return _PRIOR_WEIGHT * center_logits(np.log(self.prior))

    @property
    def layer(self) -> Layer:
        """The unadapted classifier, as a function of prepared inputs."""
        return Layer(self.weight, self.bias + self.prior_logits)

    @cached_property
    def axes(self) -> np.ndarray:
        """An orthonormal basis of the subspace that the logits depend on.

        Returns:
            A column per axis; at most `class_count - 1` of them.
        """
        rank = min(self.class_count - 1, len(self.weight))
        return compute_principal_axes(center_logits(self.weight).T, rank, seed=0)[1]

    def prepare_inputs(self, features: np.ndarray) -> np.ndarray:
        """Convert features to the space that the statistics describe.

        Args:
            features: Shape `(row_count, feature_count)`.

        Returns:
            The leading columns of `prepare_views`, as many as `weight` has rows.
        """
        return self.prepare_views(features[:, : len(self.weight)])

    def prepare_views(self, features: np.ndarray) -> np.ndarray:
        """Convert features to the input of an adapted layer.

        Args:
            features: The leading views of some rows, or all of them.

        Returns:
            The rows in float32, with each view at unit length if `normalise` is set.
        """
        rows = np.asarray(features, np.float32)
        if not self.normalise:
            return rows
        if rows.shape[1] <= max(self.view_widths[:1], default=rows.shape[1]):
            return arrays.normalize_rows(rows)
        views = np.split(rows, np.cumsum(self.view_widths)[:-1], axis=1)
        return np.hstack([arrays.normalize_rows(view) for view in views])

    def compute_logits(self, inputs: np.ndarray) -> np.ndarray:
        """Compute class log-likelihoods, without `prior_logits`.

        Args:
            inputs: Prepared rows, or one such row.

        Returns:
            Logits whose mean over the classes is 0.
        """
        return center_logits(inputs @ self.weight + self.bias).astype("f4", copy=False)

    def build_head(self, layer: Layer | None = None) -> Head:
        """Combine `prepare_views` and a layer.

        Args:
            layer: A classifier of the leading prepared views; by default the unadapted one.

        Returns:
            A classifier of features.
        """
        layer = (layer or self.layer).pad_inputs(self.feature_count)
        weight, bias = layer.weight.astype("f4") * self._view_scale, layer.bias.astype("f4")
        return Head((Layer(weight, bias, "unit_length" if self.normalise else "identity"),))

    def extract_layer(self, head: Head) -> Layer:
        """Invert `build_head`.

        Args:
            head: A classifier of features, with one layer.

        Returns:
            The same classifier, as a function of `prepare_views`.
        """
        (layer,) = head.layers
        return Layer(layer.weight / self._view_scale, layer.bias)

    def attach_views(self, view_widths: Sequence[int]) -> DomainStatistics:
        """Declare the views of the features, of which this classifier reads the first.

        Args:
            view_widths: The width of each view. If empty, any inner views are dropped.

        Returns:
            The statistics, with no classifier for the inner views.
        """
        empty = DomainStatistics(self.weight, self.bias)
        return replace(
            self,
            view_widths=np.array(view_widths, int),
            inner_weight=empty.inner_weight,
            view_top_logits=empty.view_top_logits,
        )

    def select_classes(self, indices: np.ndarray) -> DomainStatistics:
        """Drop classes.

        Args:
            indices: The classes to keep. Any beyond `class_count` are ignored.

        Returns:
            The statistics of those classes, with the prior renormalized.
        """
        indices, inner = indices[indices < self.class_count], self.inner_weight
        prior = self.class_prior[indices] if self.class_prior.size else self.class_prior
        return replace(
            self,
            weight=np.ascontiguousarray(self.weight[:, indices]),
            bias=self.bias[indices],
            class_means=self.class_means[indices] if self.has_class_means else self.class_means,
            class_prior=prior / prior.sum() if prior.size else prior,
            inner_weight=inner[:, indices] if inner.size else inner,
        )

    def measure_shift(self, inputs: np.ndarray) -> float:
        """Measure the covariate shift. A change of class prior alone gives 0.

        Args:
            inputs: Prepared target rows.

        Returns:
            The squared distance of their mean from the convex hull of `class_means`, less its
            sampling noise, in units of the within-class variance.
        """
        if not self.has_class_means:
            return _DEFAULT_SHIFT
        mean = inputs.mean(axis=0)
        total_variance = float(arrays.compute_variances(inputs, mean).sum())
        if (key := mean.tobytes()) not in self._hull_distances:
            mixture = solve_simplex_least_squares(self.class_means, mean, self.uniform_prior)
            residual = mean - mixture @ self.class_means
            self._hull_distances[key] = float(residual @ residual)
        # A source with one row per class has no within-class variance, so the target's bounds it.
        unit = max(self.variance, _WITHIN_CLASS_FRACTION * total_variance)
        return max(self._hull_distances[key] - total_variance / len(inputs), 0) / unit

    def classify_shift(self, inputs: np.ndarray) -> ShiftLevel | None:
        """Convert `measure_shift` to the level that is reported to the user.

        Args:
            inputs: Prepared target rows.

        Returns:
            The level, or None without class means or with fewer than `MIN_ROW_COUNT` rows.
        """
        if len(inputs) < MIN_ROW_COUNT or not self.has_class_means:
            return None
        shift = self.measure_shift(inputs)
        if shift < 0.5:
            return "none" if shift < 0.04 else "small"
        return "moderate" if shift < 1.5 else "large"

    def estimate_logit_bias(
        self, prior: np.ndarray, mean_logits: np.ndarray, top_logit: float, shift: float
    ) -> np.ndarray:
        """Estimate the part of a target's mean logits that the shift caused.

        Args:
            prior: The class prior that the target is assumed to have.
            mean_logits: The mean of the target's `compute_logits`.
            top_logit: Their mean top logit, which replaces missing class means.
            shift: The result of `measure_shift`.

        Returns:
            Shape `(class_count,)`.
        """
        if self.has_class_means:
            expected = _LOGIT_CONTRACTION * self.compute_logits(prior @ self.class_means)
        else:
            expected = top_logit * (prior * len(prior) - 1) / (len(prior) - 1)
        return compute_target_weight(shift) * (mean_logits - expected)

    def estimate_source_top_logit(self, logits: np.ndarray) -> float:
        """Estimate the scale of the logits on the source.

        Args:
            logits: The target's, which are used only if there are no class means.

        Returns:
            The mean top logit of at most 1,000 class means.
        """
        if not self.has_class_means:
            return compute_mean_top_logit(logits) / _LOGIT_CONTRACTION
        means = self.class_means[arrays.sample_indices(self.class_count, 1000, seed=0)]
        return compute_mean_top_logit(self.compute_logits(means))

    def estimate_axis_variance(self, inputs: np.ndarray) -> float:
        """Estimate the within-class variance along one of `axes`.

        Args:
            inputs: Prepared target rows, which are used only if `variance_per_axis` is unknown.

        Returns:
            The variance.
        """
        if not np.isnan(self.variance_per_axis):
            return self.variance_per_axis
        coordinates = self._sample_rows(inputs) @ self.axes
        return _WITHIN_CLASS_FRACTION * float(coordinates.var(axis=0).mean())

    def compute_relative_logits(self, classes: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Divide each row's top logit by the logit that its class's mean gets.

        Args:
            classes: Each row's predicted class.
            logits: Each row's centered logit for that class.

        Returns:
            Shape `(row_count,)`; about 1 for a typical source row.
        """
        if not self.has_class_means:
            return logits / (logits.mean() + 1e-12)
        products = np.einsum("ij,ji->i", self.class_means, center_logits(self.weight))
        return logits / (products + center_logits(self.bias)).clip(1e-12)[classes]

    def compute_distances(self, inputs: np.ndarray) -> np.ndarray:
        """Compute each row's squared distance from the nearest class mean.

        Args:
            inputs: Prepared rows.

        Returns:
            Shape `(row_count,)`.
        """
        center = self.class_means.mean(axis=0)
        means, distances = self.class_means - center, np.empty(len(inputs), "f4")
        half_squares = np.square(means).sum(axis=1) / 2
        for block in iterate_blocks(len(inputs), max(means.shape)):
            rows = inputs[block] - center
            similarities = (rows @ means.T - half_squares).max(axis=1)
            distances[block] = np.einsum("ij,ij->i", rows, rows) - 2 * similarities
        return distances

    def find_outliers(
        self, inputs: np.ndarray, config: OutlierConfig = OUTLIER_CONFIG
    ) -> np.ndarray:
        """Find rows much further from every class than both the source and the other rows.

        Args:
            inputs: Prepared rows.
            config: The thresholds.

        Returns:
            A mask of shape `(row_count,)`; all False without class means.
        """
        if not self.has_class_means or self._compute_excess(self._bound_distances(inputs)) <= 1:
            return np.zeros(len(inputs), bool)
        distances = self.compute_distances(inputs)
        is_distant = distances > config.distance_ratio * np.median(distances)
        return is_distant & (self._compute_excess(distances) > 1)

    def is_out_of_distribution(
        self, inputs: np.ndarray, config: OutlierConfig = OUTLIER_CONFIG
    ) -> bool:
        """Test whether most rows resemble none of the classes.

        Args:
            inputs: Prepared rows.
            config: The thresholds.

        Returns:
            True if the rows are very distant, or distant with weak logits.
        """
        if not self.has_class_means or len(inputs) < MIN_ROW_COUNT:
            return False
        inputs = self._sample_rows(inputs)
        excess = np.median(self._compute_excess(self.compute_distances(inputs)))
        logits = self.compute_logits(inputs)
        source_top_logit = self.estimate_source_top_logit(logits)
        centered_top_logit = compute_mean_top_logit(logits - logits.mean(axis=0))
        is_weak = compute_mean_top_logit(logits) < config.weak_logit_ratio * source_top_logit
        is_weak &= centered_top_logit < config.weak_centered_logit_ratio * source_top_logit
        return bool(excess > (config.max_excess_if_weak if is_weak else config.max_excess))

    @property
    def _view_scale(self) -> float:
        """A row of unit length has views of one over this length."""
        return max(len(self.view_widths), 1) ** 0.5

    @cached_property
    def _hull_distances(self) -> dict[bytes, float]:
        """A cache by target mean, since adaptation and the estimate both measure the shift."""
        return {}

    def _compute_excess(self, distances: np.ndarray) -> np.ndarray:
        return (distances - self.variance) / (self.variance + self.class_means.var(axis=0).sum())

    def _bound_distances(self, inputs: np.ndarray) -> np.ndarray:
        """Bound `compute_distances` cheaply: the nearest class is no further than the average."""
        center, blocks = self.class_means.mean(axis=0), iterate_blocks(*inputs.shape)
        radius = max((arrays.compute_norms(inputs[b] - center).max() for b in blocks), default=0)
        return radius**2 + self.class_means.var(axis=0).sum()

    def _sample_rows(self, inputs: np.ndarray) -> np.ndarray:
        indices = arrays.sample_evaluation_indices(len(inputs), self.class_count, seed=0)
        return arrays.select_rows(inputs, indices)


def compute_target_weight(shift: float) -> float:
    """Weigh the target's structure against the source's labels.

    Args:
        shift: The result of `DomainStatistics.measure_shift`.

    Returns:
        A weight in [0, 1), which is 0 without a shift.
    """
    return shift / (shift + SHIFT_SCALE)


def summarize_domain(
    initial: DomainStatistics, head: Head, features: np.ndarray
) -> DomainStatistics:
    """Compute the statistics of unlabelled data, with predictions in place of labels.

    No class mean is taken over fewer than `MIN_ROW_COUNT` distinct rows, which could reveal one.

    Args:
        initial: The statistics that `head` was adapted from.
        head: A classifier with one layer.
        features: Shape `(row_count, feature_count)`.

    Returns:
        Statistics whose unadapted classifier is `head`. With too few rows, they have no means.
    """
    layer, class_count = initial.extract_layer(head), head.output_count
    inputs, predicted = initial.prepare_views(features), head.predict(features)
    counts = np.bincount(predicted, minlength=class_count)
    prior = ((counts + 1) / (counts + 1).sum()).astype("f4")
    weight, bias = center_logits(layer.weight), center_logits(layer.bias)
    result = DomainStatistics(
        weight, bias, initial.normalise, class_prior=prior, view_widths=initial.view_widths
    )
    result = replace(result, bias=bias - result.prior_logits)
    distinct = arrays.find_distinct_rows(inputs)
    if len(distinct) < MIN_ROW_COUNT:
        return result

    # A rare or absent class gets its initial mean, translated by the shift of the overall mean.
    means = np.tile(inputs.mean(axis=0), (class_count, 1))
    if initial.has_class_means:
        shared = slice(min(initial.class_count, class_count))
        initial_means = initial.class_means[shared]
        center = (prior[shared] / prior[shared].sum()) @ initial_means
        means[shared, : len(center)] += initial_means - center
    is_common = np.bincount(predicted[distinct], minlength=class_count) >= MIN_ROW_COUNT
    sums = arrays.sum_by_class(inputs, predicted, class_count)
    means[is_common] = sums[is_common] / counts[is_common, None]
    sample = arrays.sample_evaluation_indices(len(inputs), class_count, seed=0)
    residuals = inputs[sample] - means[predicted[sample]]
    variance = max(compute_rms(residuals) ** 2 * inputs.shape[1], 1e-30)
    axis_variance = compute_rms(residuals @ result.axes) ** 2
    return replace(result, class_means=means, variance=variance, variance_per_axis=axis_variance)


def attach_class_statistics(classifier: DomainStatistics, features: np.ndarray) -> DomainStatistics:
    """Make `features` the source of a classifier that has none.

    Args:
        classifier: A classifier whose bias already contains any class prior.
        features: Shape `(row_count, feature_count)`.

    Returns:
        Statistics that measure no shift on `features`, so adapting to those changes nothing.
    """
    flat = DomainStatistics(np.ascontiguousarray(classifier.weight), classifier.bias)
    summary = summarize_domain(flat, flat.build_head(), classifier.prepare_inputs(features))
    return replace(
        classifier,
        weight=flat.weight,
        class_means=summary.class_means,
        variance=summary.variance,
        variance_per_axis=summary.variance_per_axis,
    )


def copy_class_statistics(
    initial: DomainStatistics, classifier: DomainStatistics
) -> DomainStatistics:
    """Combine one classifier with the class means, variances and prior of another.

    Args:
        initial: Provides the statistics.
        classifier: Provides the unadapted classifier, and may have additional classes.

    Returns:
        The combination. Additional classes get the average mean and the smallest prior.
    """
    padding = (0, classifier.class_count - initial.class_count)
    prior, means = np.pad(initial.prior, padding, "minimum"), initial.class_means
    if initial.has_class_means:
        means = np.pad(means, (padding, (0, 0)), "mean")
    prior /= prior.sum()
    # Too few rows to summarize are also too few to change the weights of further views.
    weight = classifier.weight[: len(initial.weight)]
    result = replace(initial, weight=weight, class_means=means, class_prior=prior)
    result = result.attach_views(initial.view_widths.tolist())
    return replace(result, bias=classifier.layer.bias - result.prior_logits)
