"""The default method, from top to bottom. docs/auto.md has the equations.

1. `source_classifier` fits a linear classifier to each view of the source.
2. `views` weights the views for this target.
3. `class_priors` runs `self_training` under several class priors, and averages the results.
4. `open_set` adds an output for unknown classes, if requested.
5. `few_shot` corrects the result with any labels.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bnc._utils import arrays
from bnc._utils.arrays import center_logits, select_rows
from bnc.estimation.accuracy import calibrate_head, estimate_accuracy
from bnc.estimation.intervals import AccuracyPosterior, AccuracyPrior, Interval, to_log_odds
from bnc.head import Head, Layer
from bnc.methods import class_priors, few_shot, open_set
from bnc.methods.base import AdaptationResult, Method, SourceData, TargetData, TargetLabels
from bnc.methods.class_priors import PriorResult, PriorStatus
from bnc.methods.config import AUTO_CONFIG, AutoConfig
from bnc.methods.source_classifier import fit_source_classifier
from bnc.methods.views import TargetViews
from bnc.statistics import (
    MIN_ROW_COUNT,
    SHIFT_SCALE,
    DomainStatistics,
    copy_class_statistics,
    summarize_domain,
)


@dataclass(frozen=True)
class AutoMethod(Method[DomainStatistics]):
    """The only method that uses labels, detects unknown classes and estimates its accuracy.

    Attributes:
        config: The hyperparameters.
        uses_statistics: True.
    """

    config: AutoConfig = AUTO_CONFIG
    uses_statistics = True

    def train(self, source: SourceData, seed: int) -> DomainStatistics:
        """Fit the nearest-class-mean classifier.

        Args:
            source: The labelled features.
            seed: Determines the cross-validation folds.

        Returns:
            The classifier with the source's statistics.
        """
        return fit_source_classifier(source, seed, self.config.source)

    def build_head(self, state: DomainStatistics) -> Head:
        """Build the unadapted classifier.

        Args:
            state: The result of `train`.

        Returns:
            A head with one layer.
        """
        return state.build_head()

    def adapt(self, state: DomainStatistics, target: TargetData, seed: int) -> AutoResult:
        """Adapt without labels, estimate the accuracy, calibrate, and then learn any labels.

        Args:
            state: The statistics to start from.
            target: The data to adapt to.
            seed: Determines all samples.

        Returns:
            The calibrated one-layer head and its accuracy.
        """
        config, class_count = self.config, state.class_count
        row_count = target.sample_count or len(target.features)
        indices = arrays.sample_adaptation_indices(row_count, class_count, seed)
        features = np.asarray(select_rows(target.features, indices), np.float32)
        sample_indices = arrays.sample_evaluation_indices(len(features), class_count, seed)
        sample = select_rows(features, sample_indices)
        views = TargetViews(state, state.prepare_views(features), seed, config)
        labels = target.labels if target.labels and len(target.labels.indices) else None

        head, status = _adapt_without_labels(views, target)
        if labels and target.class_prior is not None:
            is_random = few_shot.is_random_sample(
                head.compute_logits(sample),
                head.compute_logits(target.features[labels.indices]),
                labels.classes,
                config.few_shot,
            )
            stated, classes = target.class_prior, labels.classes
            if is_random and class_priors.is_contradicted_by_labels(stated, classes, config):
                head, _ = _adapt_without_labels(views, replace(target, class_prior=None))
                status = "contradicted by labels"
        prior = estimate_accuracy(state, head, sample, features, config.estimate)
        head = calibrate_head(head, sample, prior.interval.estimate)
        if target.new_classes:  # They start below every other logit, within reach of the labels.
            logit = float(head.compute_logits(sample).min()) - 4
            head = head.insert_outputs(target.new_classes, logit)
        if not labels:
            return AutoResult(head, prior.interval, 0, sample, features, state, status)

        head, interval = _learn_labels(views, head, prior, target, labels, indices)
        head = calibrate_head(head, sample, interval.estimate)
        status = None if status == "ambiguous" else status
        return AutoResult(head, interval, int(labels.is_new.sum()), sample, features, state, status)


@dataclass(frozen=True)
class AutoResult(AdaptationResult):
    """The adapted head, whose mean confidence is its estimated accuracy, and that estimate.

    Attributes:
        interval: The accuracy on the rows without labels.
        measured_label_count: The number of labels that measured it.
        evaluation_features: The sample of `adaptation_features` that it was estimated on.
        adaptation_features: The sample of the target that the head was adapted to.
        initial_statistics: What it was adapted from.
        prior_status: What the user should know about the class prior, if anything.
    """

    interval: Interval
    measured_label_count: int
    evaluation_features: np.ndarray
    adaptation_features: np.ndarray
    initial_statistics: DomainStatistics
    prior_status: PriorStatus | None

    @cached_property
    def target_statistics(self) -> DomainStatistics:
        """The head with the target's statistics, from which a later shift is measured.

        Returns:
            Statistics with a class for each output of `head`.
        """
        summary = summarize_domain(self.initial_statistics, self.head, self.adaptation_features)
        return replace(summary, weight=np.ascontiguousarray(summary.weight))

    def build_next_statistics(self) -> DomainStatistics:
        """Build the state from which a later adaptation continues.

        Returns:
            `target_statistics`, with the initial class means if the target had too few rows.
        """
        if self.target_statistics.has_class_means:
            return self.target_statistics
        return copy_class_statistics(self.initial_statistics, self.target_statistics)

    def estimate_head_accuracy(self, head: Head) -> AccuracyPrior:
        """Estimate the accuracy of another head, whose own confidence may be inflated.

        Args:
            head: A classifier with the same outputs.

        Returns:
            `interval`, scaled by the probability that this head gives the other's predictions.
        """
        probabilities = self.head.compute_probabilities(self.evaluation_features)
        predicted = head.predict(self.evaluation_features)
        support = probabilities[np.arange(len(predicted)), predicted].sum()
        ratio = float(support / probabilities.max(axis=1).sum())
        prior = AccuracyPrior.from_interval(self.interval)
        return replace(prior, center=to_log_odds(ratio * prior.interval.estimate))


def _adapt_without_labels(
    views: TargetViews, target: TargetData
) -> tuple[Head, PriorStatus | None]:
    statistics, inputs, config = views.statistics, views.inputs, views.config
    is_inlier = ~statistics.find_outliers(views.source_inputs, config.outliers)
    result = _adapt_to_rows(views, is_inlier, target)
    layer = result.layer.pad_inputs(inputs.shape[1])
    if target.unknown:
        predicted = Head((layer,)).predict(inputs)
        is_unknown, detector = open_set.detect_unknown_rows(
            statistics, views.source_inputs, predicted, views.source_graph, config
        )
        if is_unknown.any():
            result = _adapt_to_rows(views, ~is_unknown, target)
        layer, detector = (x.pad_inputs(inputs.shape[1]) for x in (result.layer, detector))
        layer = open_set.append_unknown_output(layer, inputs, is_unknown, detector, config.open_set)
    shift = statistics.measure_shift(views.source_inputs) if target.original else 0
    is_too_small = len(arrays.find_distinct_rows(inputs)) < MIN_ROW_COUNT
    if not target.original or shift <= SHIFT_SCALE or is_too_small:
        return statistics.build_head(layer), result.status

    # Earlier labels count only as far as this target resembles the one that they were given in.
    original_views = TargetViews(target.original, inputs, views.seed, config)
    head, status = _adapt_without_labels(
        original_views, replace(target, unknown=False, original=None)
    )
    layer = _blend_layers(layer, statistics.extract_layer(head), inputs, SHIFT_SCALE / shift)
    return statistics.build_head(layer), status


def _blend_layers(first: Layer, second: Layer, inputs: np.ndarray, first_weight: float) -> Layer:
    """Average two classifiers at equal scale. Outputs that only `first` has keep their logits."""
    count = len(second.bias)
    sample = select_rows(inputs, arrays.sample_evaluation_indices(len(inputs), count, seed=0))
    blended, other = (np.vstack([x.weight, x.bias]) for x in (first, second))
    blended -= blended[:, :count].mean(axis=1, keepdims=True)
    first_scale, second_scale = (
        arrays.compute_mean_top_logit(layer(sample)[:, :count]) for layer in (first, second)
    )
    blended[:, :count] *= first_weight
    blended[:, :count] += (1 - first_weight) * first_scale / second_scale * center_logits(other)
    return Layer(blended[:-1], blended[-1])


def _adapt_to_rows(views: TargetViews, mask: np.ndarray, target: TargetData) -> PriorResult:
    inputs = select_rows(views.inputs, np.flatnonzero(mask))
    if len(inputs) < MIN_ROW_COUNT or not np.ptp(inputs, axis=0).any():
        return PriorResult(views.statistics.layer)
    summary, stated, count = (
        views.replace_rows(inputs).summarize(),
        target.class_prior,
        views.statistics.class_count,
    )
    if target.original:  # A classifier of a few labels gains from new rows even without a shift.
        summary.shift = max(summary.shift, SHIFT_SCALE)
    if stated is not None:  # The classifier may lack some classes, or have "unknown" as one.
        stated = np.pad(stated, (0, count))[:count] + 1e-9
        stated /= stated.sum()
    return class_priors.adapt_to_priors(summary, stated, views.config)


def _learn_labels(
    views: TargetViews,
    head: Head,
    prior: AccuracyPrior,
    target: TargetData,
    labels: TargetLabels,
    sampled: np.ndarray,
) -> tuple[Head, Interval]:
    """Correct `head`, and update its `prior` with the labels' leave-one-out results.

    `sampled` indexes the rows of `target` that `views` holds.
    """
    statistics, seed, config = views.statistics, views.seed, views.config.few_shot
    sampled = sampled[arrays.sample_indices(len(sampled), arrays.ADAPTATION_SAMPLE_SIZE, seed)]
    rows = np.union1d(sampled, labels.indices)
    features, labelled = select_rows(target.features, rows), rows.searchsorted(labels.indices)
    views, layer = (
        views.replace_rows(statistics.prepare_views(features)),
        statistics.extract_layer(head),
    )
    known_count = target.new_classes.start or statistics.class_count
    logits = head.compute_logits(features)
    sample = few_shot.LabelledSample(views, logits, known_count, labelled, labels.classes)
    if len(arrays.find_distinct_rows(features)) < MIN_ROW_COUNT:
        update = few_shot.fit_minimal_correction(layer, sample, config)
    else:
        sample = few_shot.add_anchors(sample, prior.interval.low, config)
        update = few_shot.fit_label_correction(layer, sample, config)

    new, is_correct = labelled[labels.is_new], update.is_correct[: len(labelled)][labels.is_new]
    widening = (1 + len(new) / config.prior_label_count) ** 0.5
    prior = replace(prior, below=widening * prior.below, above=widening * prior.above)
    posterior = AccuracyPosterior(
        prior, update.margins, new, is_correct, views.config.estimate.posterior
    )
    unlabelled = np.setdiff1d(rows.searchsorted(sampled), labelled)
    interval = posterior.compute_interval(unlabelled if len(unlabelled) else labelled)
    if not few_shot.is_random_sample(logits, logits[labelled], labels.classes, config):
        # Hard examples say little about how rarely the easy rows are misclassified.
        above = AccuracyPrior.from_interval(interval).above
        interval = interval.widen(0, config.selection_widening * above)
    return statistics.build_head(update.layer), interval
