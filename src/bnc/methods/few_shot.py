"""Learn from a few labels, with a Gaussian process on the label-free classifier's residuals.

A label that agrees with a confident prediction has no residual, so it changes nothing and cannot
affect similar classes. If the labels show that the classifier misleads, its logits shrink to
zero, which leaves a classifier of the labels alone. The result is distilled into the linear layer.
"""

from dataclasses import dataclass, replace

import numpy as np

from bnc._utils.arrays import (
    center_logits,
    compute_mean_top_logit,
    compute_rms,
    encode_one_hot,
    sample_indices,
    softmax,
)
from bnc._utils.graph import FeatureGraph
from bnc._utils.linalg import find_root, fit_softmax_regression
from bnc.head import Layer
from bnc.methods.config import FewShotConfig
from bnc.methods.views import TargetViews


@dataclass(frozen=True)
class LabelledSample:
    """Target rows, of which some have labels.

    Attributes:
        views: The rows.
        logits: The label-free classifier's; shape `(row_count, output_count)`.
        known_count: The number of leading outputs that the source classifier has.
        indices: The labelled rows.
        classes: The correct output for each of `indices`.
    """

    views: TargetViews
    logits: np.ndarray
    known_count: int
    indices: np.ndarray
    classes: np.ndarray


@dataclass(frozen=True)
class SupervisedUpdate:
    """The result of learning from labels.

    Attributes:
        layer: The corrected classifier, not yet calibrated.
        margins: Each row's top probability minus its second, leave-one-out for labelled rows.
        is_correct: For each labelled row, whether its leave-one-out prediction is correct.
    """

    layer: Layer
    margins: np.ndarray
    is_correct: np.ndarray


def fit_label_correction(
    layer: Layer, sample: LabelledSample, config: FewShotConfig
) -> SupervisedUpdate:
    """Rescale the classifier to the labels, propagate their corrections, and refit the layer.

    Args:
        layer: The classifier that produced `sample.logits`.
        sample: The rows and labels.
        config: The hyperparameters.

    Returns:
        The corrected layer, and its leave-one-out results.
    """
    views, scale = sample.views, _fit_logit_scale(sample, config)
    subset = sample_indices(len(sample.indices), config.max_kernel_labels, views.seed)
    indices, classes = sample.indices[subset], sample.classes[subset]
    probabilities = softmax(scale * sample.logits)
    targets, view_weights = _regress_residuals(views, probabilities, indices, classes, config)
    is_correct = targets[sample.indices].argmax(axis=1) == sample.classes
    margins = _compute_margins(targets)

    # Squaring suppresses the small values that least squares leaves on the wrong classes. Doubled
    # logits give the squared probabilities, so zero residuals still change nothing.
    targets, scale = np.square(targets.clip(1e-6)), 2 * scale
    targets /= targets.sum(axis=1, keepdims=True)
    targets[sample.indices] = encode_one_hot(sample.classes, targets.shape[1])
    graph = views.join_graphs(view_weights)
    class_count = max(config.distilled_class_count, 2 * len(np.unique(classes)))
    weight, bias = _distill_correction(graph, scale * sample.logits, targets, class_count, config)
    layer = Layer(scale * layer.weight + weight, scale * layer.bias + bias)
    layer = _enforce_label_margins(layer, graph, views.inputs[indices], classes, config)
    return SupervisedUpdate(layer, margins, is_correct)


def fit_minimal_correction(
    layer: Layer, sample: LabelledSample, config: FewShotConfig
) -> SupervisedUpdate:
    """Fit the labels with a minimum-norm update, for a target too small to have a graph.

    Args:
        layer: The classifier that produced `sample.logits`.
        sample: The rows and labels. The source's class means keep their logits.
        config: The hyperparameters.

    Returns:
        The corrected layer, and the results of `layer` on the labels.
    """
    statistics, is_true = sample.views.statistics, encode_one_hot(sample.classes, len(layer.bias))
    deficits = _compute_deficits(sample.logits[sample.indices], is_true)
    margin = config.margin * compute_mean_top_logit(sample.logits)
    increments = is_true * np.where(deficits >= 0, deficits + margin, 0)[:, None]
    inputs = sample.views.source_inputs[sample.indices]
    if statistics.has_class_means:
        center = statistics.class_means.mean(axis=0)
        inputs = np.vstack([inputs, statistics.class_means]) - center
    else:  # Stay in the span of the existing weights, so that no weight reveals a row's features.
        center, inputs = np.zeros(inputs.shape[1]), inputs @ statistics.axes @ statistics.axes.T
    weight = np.linalg.pinv(inputs.astype(float), rcond=1e-3)[:, : len(increments)] @ increments
    update = Layer(weight, -center @ weight).pad_inputs(len(layer.weight))
    layer = Layer(layer.weight + update.weight, layer.bias + update.bias)
    return SupervisedUpdate(layer, _compute_margins(softmax(sample.logits)), deficits < 0)


def add_anchors(
    sample: LabelledSample, min_accuracy: float, config: FewShotConfig
) -> LabelledSample:
    """Balance a biased set of labels with pseudo-labels.

    Users often label only one class, or only errors. Treated as a random sample, such labels would
    imply that every row is of that class, or misclassified.

    Args:
        sample: The rows and labels.
        min_accuracy: The lower bound of the label-free accuracy. The lower it is, the more errors
            a random sample may contain.
        config: The hyperparameters.

    Returns:
        `sample` with any pseudo-labels appended to its labels.
    """
    logits, is_novel = sample.logits[:, : sample.known_count], sample.classes >= sample.known_count
    unlabelled = np.setdiff1d(np.arange(len(logits)), sample.indices)
    if not len(unlabelled):
        return sample
    if is_novel.mean() > 0.5:
        graph = sample.views.source_graph
        distances = graph.compute_distances(logits, sample.indices[is_novel])[unlabelled].min(1)
        distant = unlabelled[distances > np.median(distances)]
        count = int(is_novel.sum() - (~is_novel).sum())  # Leaves half of the labels novel.
        anchors = distant[_rank_by_class_margin(logits[distant])[:count]]
    elif _is_biased(sample, logits, min_accuracy, config):
        # A random sample would also contain correct rows, which tend to be the confident ones.
        weights = softmax(logits[unlabelled]).max(axis=1).astype(float) ** 2
        count = min(config.anchors_per_label * len(is_novel), config.max_anchor_count, len(weights))
        rng = np.random.default_rng(sample.views.seed)
        anchors = rng.choice(unlabelled, count, replace=False, p=weights / weights.sum())
    else:
        return sample
    classes = np.append(sample.classes, logits[anchors].argmax(axis=1))
    return replace(sample, indices=np.append(sample.indices, anchors), classes=classes)


def is_random_sample(
    logits: np.ndarray, labelled_logits: np.ndarray, classes: np.ndarray, config: FewShotConfig
) -> bool:
    """Test whether labels are plausibly of randomly chosen rows.

    Corrections of a good classifier have low margins. Errors at typical margins mean that the
    classifier is wrong in general.

    Args:
        logits: The label-free classifier's, for a random sample of the target.
        labelled_logits: The same for the labelled rows.
        classes: Their labels.
        config: The hyperparameters.

    Returns:
        True if there are enough labels of several classes, and a rank-sum test finds their
        margins not significantly low.
    """
    from scipy.special import ndtr

    has_correct = (labelled_logits.argmax(axis=1) == classes).any()
    min_count = config.min_representative_count if has_correct else config.min_correction_count
    if len(classes) < min_count or (classes == classes[0]).all():
        return False
    ranks = np.sort(_compute_margins(logits)).searchsorted(_compute_margins(labelled_logits))
    z_score = (np.mean(ranks + 0.5) / len(logits) - 0.5) * np.sqrt(12 * len(classes))
    return bool(ndtr(z_score) > config.significance / 2)


def _fit_logit_scale(sample: LabelledSample, config: FewShotConfig) -> float:
    """Return the maximum-likelihood factor on the logits, which is near 0 if they mislead.

    The classifier's own predictions count as `config.pseudo_label_count` further labels, and a
    uniform label keeps the factor finite. A label of a new class counts as a uniform one too.
    """
    logits = center_logits(sample.logits[sample.indices, : sample.known_count])
    unit, is_known = compute_rms(logits), sample.classes < sample.known_count
    logits = logits / unit
    total = logits[is_known, sample.classes[is_known]].sum()
    total += config.pseudo_label_count * compute_mean_top_logit(logits)
    observed = total / (len(logits) + config.pseudo_label_count + 1 / sample.known_count)

    def compute_gradient(log_scale: float) -> float:
        return float((softmax(np.exp(log_scale) * logits) * logits).sum(axis=1).mean() - observed)

    return float(np.exp(find_root(compute_gradient, -4, 4))) / unit


def _regress_residuals(
    views: TargetViews,
    probabilities: np.ndarray,
    indices: np.ndarray,
    classes: np.ndarray,
    config: FewShotConfig,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior probabilities, leave-one-out at `indices`, and the views' weights.

    The kernel is a weighted sum of one per view, a constant and the labels' noise. The constant is
    an offset for each class, through which the labels inform the class prior.
    """
    rate, view_count = config.kernel_rate, len(views.embeddings)
    kernels = [
        np.expm1(rate * (x @ x[indices].T)) / float(np.expm1(rate)) for x in views.embeddings
    ]
    kernels.append(np.ones_like(kernels[0]))
    labels = encode_one_hot(classes, probabilities.shape[1]).astype(float)
    residuals = labels - probabilities[indices]
    components = np.stack([*(kernel[indices] for kernel in kernels), np.eye(len(indices))])
    medians = np.append(np.full(view_count, 1 / view_count), [config.nuisance_ratio] * 2)
    weights = _fit_kernel_weights(components, residuals, medians)
    inverse = np.linalg.inv(np.tensordot(weights, components, 1))
    duals = inverse @ residuals
    kernel = sum(weight * x for weight, x in zip(weights.tolist(), kernels, strict=False))
    result = probabilities + kernel @ duals.astype("f4")
    result[indices] = labels - duals / inverse.diagonal()[:, None]
    return result, weights[:view_count] / weights[:view_count].sum()


def _fit_kernel_weights(
    kernels: np.ndarray, residuals: np.ndarray, medians: np.ndarray
) -> np.ndarray:
    """Maximize the marginal likelihood, with the amplitude profiled out.

    The logarithm of each weight has a standard normal prior around that of its median.
    """
    from scipy import linalg, optimize

    row_count, output_count = len(residuals), residuals.shape[1] - 1
    flat = kernels.reshape(len(kernels), -1)

    def compute_loss(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        weights = medians * np.exp(offsets)
        factor = linalg.cho_factor((weights @ flat).reshape(row_count, row_count))
        inverse = linalg.cho_solve(factor, np.eye(row_count))
        duals = inverse @ residuals
        quadratic = np.vdot(duals, residuals) + 1e-9
        loss = row_count / 2 * np.log(quadratic) + np.log(factor[0].diagonal()).sum()
        by_entry = (inverse - row_count / quadratic * duals @ duals.T) / 2
        gradient = output_count * weights * (flat @ by_entry.ravel())
        return output_count * loss + offsets @ offsets / 2, gradient + offsets

    # The bounds keep the kernel positive definite in floating point.
    options, bounds = {"maxiter": 15, "ftol": 1e-4}, [(-5, 5)] * len(medians)
    best = optimize.minimize(compute_loss, 0 * medians, jac=True, bounds=bounds, options=options)
    return medians * np.exp(best.x)


def _distill_correction(
    graph: FeatureGraph,
    logits: np.ndarray,
    targets: np.ndarray,
    class_count: int,
    config: FewShotConfig,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and bias that move `logits` to `targets`, in `class_count` classes only."""
    bias_input, probabilities = len(logits) ** -0.5, softmax(logits)
    design = np.column_stack([graph.whitened, np.full(len(logits), bias_input, "f4")])
    errors = np.square(probabilities - targets).sum(axis=0)
    is_free = np.isin(np.arange(len(errors)), np.argsort(-errors)[:class_count])
    # The other classes are merged into one column, whose logit is fixed.
    fixed = np.log((probabilities @ ~is_free).clip(1e-37) / probabilities.max(axis=1))
    offsets = np.column_stack([logits[:, is_free] - logits.max(axis=1, keepdims=True), fixed])
    targets = np.column_stack([targets[:, is_free], targets @ ~is_free])
    ridge, iterations = config.distillation_ridge, config.distillation_iterations
    coefficients = np.zeros((design.shape[1], len(errors)), "f4")
    _, coefficients[:, is_free] = fit_softmax_regression(
        design, offsets, targets, slice(-1), ridge=ridge, max_iterations=iterations
    )
    weight, bias = graph.map_to_inputs(coefficients[:-1])
    return weight, bias + coefficients[-1] * bias_input


def _enforce_label_margins(
    layer: Layer,
    graph: FeatureGraph,
    inputs: np.ndarray,
    classes: np.ndarray,
    config: FewShotConfig,
) -> Layer:
    """Update `layer` to predict every label, along directions that barely affect other rows."""
    is_true = encode_one_hot(classes, len(layer.bias))
    directions = graph.compute_selective_weights(inputs)
    responses = (inputs - graph.center) @ directions
    ridge = config.margin_ridge * np.trace(responses) / len(classes) + 1e-20
    margin = config.margin * compute_mean_top_logit(layer(inputs))
    for _ in range(3):  # The ridge leaves a part of each deficit, which the next round removes.
        deficits = _compute_deficits(layer(inputs), is_true)
        if (deficits < 0).all():
            break
        increments = is_true * np.where(deficits >= 0, deficits + margin, 0)[:, None]
        coefficients = np.linalg.solve(responses + ridge * np.eye(len(classes)), increments)
        update = (directions @ coefficients).astype("f4")
        layer = Layer(layer.weight + update, layer.bias - graph.center @ update)
    return layer


def _is_biased(
    sample: LabelledSample, logits: np.ndarray, min_accuracy: float, config: FewShotConfig
) -> bool:
    """Test whether the labels have too many errors, or too few classes, for a random sample."""
    inputs, indices, classes = sample.views.source_inputs, sample.indices, sample.classes
    if is_random_sample(logits, logits[indices], classes, config):
        return False
    if (classes != classes[0]).any():
        error_rate = np.mean(classes != logits[indices].argmax(axis=1))
        return bool(error_rate > max(1.1 - min_accuracy, config.max_error_rate))
    # If labels of one class have the mean of a random sample, the whole target is of that class.
    difference = inputs[indices].mean(axis=0) - inputs.mean(axis=0)
    is_typical = len(indices) * difference @ difference < 1.5 * inputs.var(axis=0).sum()
    return len(indices) < config.min_representative_count or not is_typical


def _rank_by_class_margin(logits: np.ndarray) -> np.ndarray:
    """Order the rows round-robin over their predicted classes, by decreasing margin in each."""
    order = np.argsort(-_compute_margins(logits))
    predicted, ranks = logits[order].argmax(axis=1), np.empty(len(order), int)
    for label in np.unique(predicted):
        ranks[predicted == label] = np.arange(np.count_nonzero(predicted == label))
    return order[np.argsort(ranks, kind="stable")]


def _compute_margins(scores: np.ndarray) -> np.ndarray:
    second, first = np.partition(scores, -2, axis=1)[:, -2:].T
    return first - second


def _compute_deficits(logits: np.ndarray, is_true: np.ndarray) -> np.ndarray:
    """Return each row's largest other logit minus its true one, which is negative if correct."""
    return np.where(is_true, -np.inf, logits).max(axis=1) - logits[is_true]
