"""Knowledge distillation into a linear layer, regularized toward an existing one."""

from dataclasses import dataclass

import numpy as np

from bnc._utils.arrays import center_logits, compute_mean_top_logit
from bnc._utils.linalg import compute_principal_axes, fit_softmax_regression
from bnc.head import Layer


@dataclass(frozen=True)
class StudentConfig:
    """The student's hyperparameters. docs/results/own-classifier.md says how they were chosen.

    Attributes:
        axis_count: The number of principal axes along which the weights may change.
        whitening_power: The power of each axis's variance that it is divided by. 0.5 is full
            whitening.
        bias_input: The constant input that represents the bias, beside rows of about unit length.
        initial_top_logit: The initial layer is rescaled to this mean top logit, as the targets are.
        ridge: The L2 penalty on the change of the weights.
        ridge_from_zero: That penalty when the initial layer is zero, and so is no useful prior.
        scale_ridge: The L2 penalty on the change of the initial layer's scale.
        scale_step: The change of that scale per unit of its parameter. It makes the loss about as
            steep in the scale as in a weight.
        max_iterations: The solver's iteration limit.
        fold_count: The number of cross-validation folds.
        held_out_limit: Cross-validation stops after the fold that reaches this many rows.
        min_z_score: The number of standard errors by which a student must agree with the teacher
            more often than the layer that it would replace.
    """

    axis_count: int = 256
    whitening_power: float = 0.25
    bias_input: float = 0.5
    initial_top_logit: float = 8.0
    ridge: float = 0.01
    ridge_from_zero: float = 0.005
    scale_ridge: float = 0.1
    scale_step: float = 0.1
    max_iterations: int = 80
    fold_count: int = 4
    held_out_limit: int = 400
    min_z_score: float = 2


STUDENT_CONFIG = StudentConfig()


@dataclass(frozen=True)
class HeldOutAgreement:
    """Whether a student predicts the teacher's class on rows that it was not fitted to.

    Attributes:
        indices: The held-out rows.
        agrees: A boolean for each of them.
    """

    indices: np.ndarray
    agrees: np.ndarray

    @property
    def agreement(self) -> float:
        """The fraction of rows that agree, or 0 if none was held out."""
        return float(self.agrees.mean()) if len(self.indices) else 0.0

    def is_better_than(
        self, other_agrees: np.ndarray, config: StudentConfig = STUDENT_CONFIG
    ) -> bool:
        """Compare the student with another classifier by McNemar's test.

        Args:
            other_agrees: Whether that classifier agrees with the teacher, for every row.
            config: The hyperparameters.

        Returns:
            Whether the student agrees significantly more often.
        """
        other = other_agrees[self.indices]
        wins, losses = np.sum(self.agrees & ~other), np.sum(other & ~self.agrees)
        return bool(wins - losses > config.min_z_score * np.sqrt(wins + losses + 1))


def fit_student(
    initial: Layer,
    inputs: np.ndarray,
    targets: np.ndarray,
    seed: int,
    config: StudentConfig = STUDENT_CONFIG,
) -> Layer:
    """Fit logistic regression to soft targets, with an L2 penalty toward a multiple of `initial`.

    Args:
        initial: A layer without activation. It may be zero.
        inputs: Shape `(row_count, feature_count)`.
        targets: The teacher's probabilities; shape `(row_count, class_count)`.
        seed: Seeds the principal axes.
        config: The hyperparameters.

    Returns:
        The student, with the shape of `initial`.
    """
    mean = inputs.mean(axis=0)
    centered = inputs - mean
    sums_of_squares, axes = compute_principal_axes(centered, config.axis_count, seed)
    variances = sums_of_squares / len(inputs)
    axes = axes * (variances + variances.sum() / config.axis_count) ** -config.whitening_power
    design = centered @ axes
    norm = float(np.sqrt(np.vdot(design, design) / len(inputs))) + 1e-12
    design = np.column_stack([design / norm, np.full(len(inputs), config.bias_input, np.float32)])

    logits = center_logits(initial(inputs))
    temperature = compute_mean_top_logit(logits) / config.initial_top_logit if logits.any() else 1.0
    # Of thousands of classes, only the few that either side predicts need new weights.
    active = np.union1d(logits.argmax(axis=1), targets.argmax(axis=1))
    scale, coefficients = fit_softmax_regression(
        design,
        logits / temperature,
        targets,
        active,
        ridge=config.ridge if logits.any() else config.ridge_from_zero,
        max_iterations=config.max_iterations,
        scale_step=config.scale_step,
        scale_ridge=config.scale_ridge,
    )

    weight = scale / temperature * center_logits(initial.weight).astype(np.float32)
    bias = scale / temperature * center_logits(initial.bias).astype(np.float32)
    update = axes @ coefficients[:-1] / norm
    weight[:, active] += update
    bias[active] += config.bias_input * coefficients[-1] - mean @ update
    return Layer(weight, bias)


def cross_validate_student(
    initial: Layer,
    inputs: np.ndarray,
    targets: np.ndarray,
    seed: int,
    config: StudentConfig = STUDENT_CONFIG,
) -> HeldOutAgreement:
    """Measure the agreement of `fit_student` with the teacher by k-fold cross-validation.

    Args:
        initial: A layer without activation. It may be zero.
        inputs: Shape `(row_count, feature_count)`.
        targets: The teacher's probabilities; shape `(row_count, class_count)`.
        seed: Seeds the folds and the students.
        config: The hyperparameters.

    Returns:
        The agreement on the held-out rows. There are none if `row_count` is 1.
    """
    order = np.random.default_rng(seed).permutation(len(inputs))
    indices: list[int] = []
    predictions: list[int] = []
    for fold in np.array_split(order, config.fold_count):
        if 0 < len(fold) < len(inputs) and len(indices) < config.held_out_limit:
            training = np.setdiff1d(order, fold)
            student = fit_student(initial, inputs[training], targets[training], seed, config)
            indices += fold.tolist()
            predictions += student(inputs[fold]).argmax(axis=1).tolist()
    return HeldOutAgreement(np.array(indices, int), targets[indices].argmax(axis=1) == predictions)
