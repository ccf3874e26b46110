"""Self-train under hypotheses about the target's class prior, and combine the results.

Imbalanced predictions have two causes. If the shift biases the classifier, balancing them corrects
it. If some classes really are rare, balancing does great harm. Where the target does not
distinguish the two, an average over both hypotheses is safer than a choice. A prior that the user
states settles the question, as far as the data and the labels agree with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from bnc._utils import arrays
from bnc._utils.arrays import compute_total_variation, softmax
from bnc._utils.linalg import solve_simplex_least_squares
from bnc.head import Head, Layer
from bnc.methods.config import AUTO_CONFIG, AutoConfig, PriorConfig
from bnc.methods.self_training import Candidate, TargetSummary, self_train
from bnc.statistics import SHIFT_SCALE

type PriorStatus = Literal["ambiguous", "contradicted by data", "contradicted by labels"]

_ASSUMED_PRIORS = ("uniform", "source")


@dataclass(frozen=True)
class PriorResult:
    """A classifier that was adapted without labels.

    Attributes:
        layer: The classifier, as a function of the target's inputs.
        status: "ambiguous" if no prior was stated and one would change the result, or "contradicted
            by data" if the stated prior was discounted.
    """

    layer: Layer
    status: PriorStatus | None = None


def adapt_to_priors(
    target: TargetSummary, stated: np.ndarray | None, config: AutoConfig
) -> PriorResult:
    """Average the candidates by their evidence, and combine that with any stated prior.

    Args:
        target: The target and the source classifier.
        stated: The user's approximate class prior.
        config: The hyperparameters.

    Returns:
        The adapted classifier.
    """
    candidates, row_count = build_candidates(target, config), len(target.inputs)
    weights = _weigh_candidates(target, candidates, config)
    layer = _combine_layers(list(weights.values()), [x.layer for x in candidates.values()])
    predicted, tolerance = Head((layer,)).predict(target.inputs), config.priors.tolerance
    frequencies = arrays.compute_class_frequencies(predicted, len(layer.bias))
    if stated is None:
        gap = min(
            measure_misfit(frequencies, candidates[x].prior, row_count) for x in _ASSUMED_PRIORS
        )
        is_ambiguous = target.shift > SHIFT_SCALE and gap > tolerance
        return PriorResult(layer, "ambiguous" if is_ambiguous else None)

    # The predicted frequencies keep a class whose stated fraction was rounded to 0.
    prior = ((1 - tolerance) * stated + tolerance * target.frequencies).astype("f4")
    adjustment = arrays.center_logits(np.log(prior + 1 / row_count))
    (candidate,) = self_train(target, [prior], config.self_training, adjustment)
    # Either self-training cannot reach the prior, or the evidence supports an assumed one.
    support = sum(weights[name] for name in _ASSUMED_PRIORS)
    conflict = support * measure_misfit(frequencies, prior, row_count)
    misfit = max(measure_misfit(candidate.frequencies, prior, row_count), conflict**2)
    if misfit <= tolerance:
        return PriorResult(candidate.layer)
    weight = (tolerance / misfit) ** 2
    combined = _combine_layers([weight, 1 - weight], [candidate.layer, layer])
    return PriorResult(combined, "contradicted by data")


def is_contradicted_by_labels(stated: np.ndarray, classes: np.ndarray, config: AutoConfig) -> bool:
    """Compare a Dirichlet distribution around a stated prior with the flat one, by Bayes factor.

    Args:
        stated: The user's class prior.
        classes: The labels of a random sample. Those beyond the prior's classes are ignored.
        config: The hyperparameters.

    Returns:
        Whether the odds for the stated prior fall below `config.few_shot.significance`.
    """
    from scipy import special

    counts = np.bincount(classes, minlength=len(stated))[: len(stated)]

    def compute_log_evidence(concentration: np.ndarray) -> float:
        total = concentration.sum()
        by_class = special.gammaln(concentration + counts) - special.gammaln(concentration)
        return by_class.sum() + special.gammaln(total) - special.gammaln(total + counts.sum())

    # The frequencies in this many draws have a total variation of about the tolerance.
    draw_count, flat = len(stated) / (2 * np.pi * config.priors.tolerance**2), np.ones(len(stated))
    log_factor = compute_log_evidence(flat + draw_count * stated) - compute_log_evidence(flat)
    return bool(log_factor < special.logit(config.few_shot.significance))


def measure_misfit(frequencies: np.ndarray, prior: np.ndarray, row_count: int) -> float:
    """Measure how far class frequencies are from a prior.

    Args:
        frequencies: The observed class distribution.
        prior: The expected one.
        row_count: The number of observations.

    Returns:
        Their total variation distance, less its expectation from sampling alone.
    """
    noise = np.sqrt(prior * (1 - prior).clip(0) / (2 * np.pi * row_count)).sum()
    return float(max(compute_total_variation(frequencies, prior) - noise, 0))


def build_candidates(
    target: TargetSummary, config: AutoConfig = AUTO_CONFIG
) -> dict[str, Candidate]:
    """Self-train under four class priors: two estimated from the target, and two assumed.

    Args:
        target: The target and the source classifier.
        config: The hyperparameters.

    Returns:
        The candidates "unadapted", "counted", "matched", "uniform" and "source", in that order.
    """
    statistics, counted, unit = target.statistics, target.frequencies, target.unadapted_top_logit
    priors = {
        "counted": counted,
        "matched": _estimate_matched_prior(target, config.priors),
        "uniform": statistics.uniform_prior,
        "source": statistics.prior,
    }
    distinct = {prior.tobytes(): prior for prior in priors.values()}  # Two are often equal.
    trained = self_train(target, list(distinct.values()), config.self_training)
    by_prior = dict(zip(distinct, trained, strict=True))
    bias = arrays.center_logits(statistics.bias) + statistics.prior_logits
    layer = Layer(arrays.center_logits(statistics.weight).astype("f4") / unit, bias / unit)
    unadapted = Candidate(layer.pad_inputs(len(target.weight)), counted, counted, 0 * counted)
    return {"unadapted": unadapted} | {name: by_prior[p.tobytes()] for name, p in priors.items()}


def compute_evidence(
    target: TargetSummary,
    candidates: dict[str, Candidate],
    config: PriorConfig = AUTO_CONFIG.priors,
) -> np.ndarray:
    """Compute the regressors of the multinomial logit that weights the candidates.

    Args:
        target: The target and the source classifier.
        candidates: The result of `build_candidates`.
        config: The hyperparameters.

    Returns:
        A row per candidate, and a column per key of `config.evidence_weights`.
    """
    row_count, class_count = len(target.inputs), target.statistics.class_count
    concentration = arrays.compute_concentration(target.frequencies)
    log_shift, rows = np.log(target.shift + SHIFT_SCALE), []
    for name in candidates:
        # The unadapted classifier has the counted prior, so it gets that candidate's fit too.
        candidate = candidates["counted" if name == "unadapted" else name]
        prior = candidate.prior
        terms = {
            name: 1.0,
            # Under a wrong prior, even the aligned logits predict other frequencies.
            "misfit": np.log(measure_misfit(candidate.frequencies, prior, row_count) + 0.05),
            # A prior with few classes has fewer ways to split one class by mistake.
            "entropy": _compute_normalized_entropy(prior),
        }
        if name == "unadapted":
            terms["unadapted: few classes"] = 1 / class_count
            terms["unadapted: few rows"] = row_count**-0.5
        elif name in _ASSUMED_PRIORS:
            # A target that the source classifier puts in one class probably is of one class.
            terms["assumed: concentration"] = concentration
            # This is near 1 if every class is a well-separated cluster.
            skewness = max(float(candidate.skewness @ prior), 0)
            terms["assumed: separation"] = skewness**2 / class_count
            # Any partition of the target, such as by style, can be mistaken for a few classes.
            terms["assumed: classes"] = np.log(min(class_count, config.max_evidence_classes))
            terms["assumed: shift"] = log_shift
            source_prior = target.statistics.prior
            terms["assumed: unlike source"] = compute_total_variation(prior, source_prior)
        else:
            # An estimated prior depends on the source logits, which a large shift biases.
            terms["estimated: shift"] = log_shift
            terms["estimated: concentration"] = concentration
        rows.append([terms.get(key, 0) for key in config.evidence_weights])
    return np.array(rows)


def _weigh_candidates(
    target: TargetSummary, candidates: dict[str, Candidate], config: AutoConfig
) -> dict[str, float]:
    coefficients = list(config.priors.evidence_weights.values())
    logits = compute_evidence(target, candidates, config.priors) @ coefficients
    bonus = config.views.assumed_prior_log_odds * target.inner_fraction
    logits += bonus * np.isin(list(candidates), _ASSUMED_PRIORS)
    weights = dict(zip(candidates, softmax(logits).tolist(), strict=True))
    for name in _ASSUMED_PRIORS:
        vetoed = weights[name] * _compute_veto(target, candidates[name], config.priors)
        weights[name] -= vetoed
        weights["unadapted"] += vetoed
    return weights


def _combine_layers(weights: Sequence[float], layers: Sequence[Layer]) -> Layer:
    pairs = list(zip(weights, layers, strict=True))
    weight = reduce(np.add, (factor * layer.weight for factor, layer in pairs))
    return Layer(weight, reduce(np.add, (factor * layer.bias for factor, layer in pairs)))


def _estimate_matched_prior(target: TargetSummary, config: PriorConfig) -> np.ndarray:
    """Find the mixture of class means that matches the target's mean, as under label shift.

    A covariate shift moves the mean too, so the larger it is, the stronger the regularization.
    """
    statistics, (counted_weight, source_weight) = target.statistics, config.initial_weights
    initial = counted_weight * target.frequencies + source_weight * statistics.prior
    if not statistics.has_class_means:
        return initial
    center = statistics.class_means.mean(axis=0)
    inputs = target.inputs[:, : len(center)]
    means = (statistics.class_means - center) @ statistics.axes
    mean = (target.graph.center[: len(center)] - center) @ statistics.axes
    noise = (target.shift + SHIFT_SCALE) * statistics.estimate_axis_variance(inputs)
    ridge = noise * len(initial) ** 3 / config.matching_ridge_divisor
    return solve_simplex_least_squares(config.matching_contraction * means, mean, initial, ridge)


def _compute_veto(target: TargetSummary, candidate: Candidate, config: PriorConfig) -> float:
    """Return 1 if the predictions fall in few of many classes and balancing finds no clusters.

    A large target of one class looks like that, and the evidence weights were fitted on none.
    """
    class_count = len(candidate.prior)
    if class_count < config.veto_min_classes:
        return 0.0
    imbalance = 1 - _compute_normalized_entropy(target.frequencies)
    skewness = float(candidate.skewness @ candidate.prior) * class_count**0.25
    lacks_clusters = np.interp(skewness, config.veto_skewness, (1, 0))
    return float(lacks_clusters * np.interp(imbalance, config.veto_imbalance, (0, 1)))


def _compute_normalized_entropy(distribution: np.ndarray) -> float:
    nonzero = distribution[distribution > 0]
    return float(-nonzero @ np.log(nonzero)) / np.log(len(distribution))
