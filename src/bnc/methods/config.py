"""The hyperparameters of `auto`. docs/auto.md has the equations that they appear in."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bnc._utils.graph import GraphConfig
from bnc.estimation.accuracy import EstimateConfig
from bnc.statistics import OutlierConfig

# Fitted by `python -m benchmarks.fit_auto`. `class_priors.compute_evidence` defines the keys.
_EVIDENCE_WEIGHTS = {
    "counted": 2.51,
    "matched": -1.48,
    "uniform": 0.5,
    "source": -1.83,
    "misfit": -1.45,
    "entropy": -7.33,
    "estimated: shift": -1.12,
    "estimated: concentration": -5.99,
    "assumed: concentration": -3.47,
    "assumed: separation": 3.16,
    "unadapted: few classes": 4.12,
    "unadapted: few rows": 26.08,
    "assumed: shift": 0.03,
    "assumed: classes": 1.57,
    "assumed: unlike source": -11.64,
}


@dataclass(frozen=True)
class SourceConfig:
    """Hyperparameters of the source classifier.

    Attributes:
        cosine_ridges: The whitening ridges to try, in units of the mean within-class variance.
            The first is the default, as it is the most robust to shift.
        lda_ridge: The same ridge for linear discriminant analysis (LDA).
        lda_min_gain: The held-out accuracy by which LDA must win. It often gains a few points on
            the source and loses many more under shift.
        axis_count: The number of within-class principal axes that are whitened.
        covariance_sample_size: The number of rows that those axes are computed from.
        fold_count: The number of cross-validation folds.
        held_out_count: No further folds are evaluated once this many rows are held out.
        name_weight: The weight of zero-shot logits whose accuracy on the source is perfect.
        name_exponent: That weight is multiplied by their chance-corrected accuracy to this power.
    """

    cosine_ridges: tuple[float, ...] = (5.0, 1.0)
    lda_ridge: float = 0.1
    lda_min_gain: float = 0.08
    axis_count: int = 96
    covariance_sample_size: int = 8192
    fold_count: int = 5
    held_out_count: int = 500
    name_weight: float = 1.0
    name_exponent: float = 4


@dataclass(frozen=True)
class ViewConfig:
    """Hyperparameters for features with several views.

    Attributes:
        evidence_exponent: A view's label-free weight is proportional to its evidence to this power.
        assumed_prior_log_odds: Times the inner views' weight, it is added to the evidence for the
            uniform and the source prior, whose self-training gains most from those views.
    """

    evidence_exponent: float = 6
    assumed_prior_log_odds: float = 1.5


@dataclass(frozen=True)
class SelfTrainingConfig:
    """Hyperparameters of self-training under one class prior.

    Attributes:
        round_count: The number of pseudo-labelling rounds.
        inverse_temperatures: Those of the first and last round. A soft start lets large clusters
            form first.
        max_target_weight: The maximum weight, in [0, 1), of the self-training logits relative to
            the source logits.
        half_weight_rows: The number of rows per class at which that weight is halved.
        max_dense_size: If rows times classes exceeds this, each row gets a shortlist of classes.
        shortlist_length: The number of classes on a shortlist.
    """

    round_count: int = 9
    inverse_temperatures: tuple[float, float] = (0.7, 4.5)
    max_target_weight: float = 0.8
    half_weight_rows: float = 8
    max_dense_size: int = 2_000_000
    shortlist_length: int = 16


@dataclass(frozen=True)
class PriorConfig:
    """Hyperparameters for proposing class priors and weighting their classifiers.

    Attributes:
        initial_weights: The weights of the counted and the source prior in the initial value of
            the matched prior.
        matching_contraction: The factor by which a shift is assumed to contract the class means.
        matching_ridge_divisor: Divides the penalty that keeps the matched prior near its initial
            value.
        evidence_weights: The coefficients of the multinomial logit over the candidates.
        max_evidence_classes: The class count is capped at this in the evidence, as the weights
            were fitted on no more.
        veto_min_classes: From this class count, an assumed prior can be vetoed.
        veto_skewness: The range of skewness, times the fourth root of the class count, over which
            the veto fades out. Splitting one Gaussian class gives at most this much.
        veto_imbalance: The range of one minus the predictions' normalized entropy over which the
            veto fades in.
        tolerance: The total variation by which a stated prior may be wrong.
    """

    initial_weights: tuple[float, float] = (0.7, 0.3)
    matching_contraction: float = 0.8
    matching_ridge_divisor: float = 25
    evidence_weights: Mapping[str, float] = field(default_factory=_EVIDENCE_WEIGHTS.copy)
    max_evidence_classes: int = 100
    veto_min_classes: int = 10
    veto_skewness: tuple[float, float] = (0.95, 1.35)
    veto_imbalance: tuple[float, float] = (0.15, 0.3)
    tolerance: float = 0.1


@dataclass(frozen=True)
class FewShotConfig:
    """Hyperparameters for learning from target labels.

    Attributes:
        prior_label_count: The number of labels that doubles the variance of the label-free
            estimate, which describes the head before the labels changed it.
        selection_widening: The factor on the interval's upper part, in log-odds, if the labels are
            not a random sample.
        max_kernel_labels: The number of labels in the Gaussian process, whose cost is cubic.
            Any others are used only in the distillation.
        pseudo_label_count: The number of labels that the label-free predictions count as when
            their scale is fitted.
        kernel_rate: A view's kernel is `expm1(kernel_rate * cosine)`, scaled to 1 on the diagonal.
        nuisance_ratio: The prior median of the class offsets' and the labels' noise variance,
            relative to the total of the views' kernels.
        distillation_ridge: The penalty on the change of the linear layer.
        distillation_iterations: The iteration limit of its solver.
        distilled_class_count: The number of classes whose weights change, or twice the number of
            labelled classes if that is larger.
        margin: The margin that a labelled row must get, as a fraction of the mean top logit.
        margin_ridge: Lets labels that no linear layer can satisfy, such as errors, go unmet.
        max_error_rate: Labels may contradict this fraction of their predictions without counting
            as biased, since even a good classifier's hardest rows are often wrong.
        min_representative_count: Fewer labels never count as a random sample.
        min_correction_count: The same, if every label contradicts its prediction.
        significance: The level of the tests for a random sample and against a stated prior.
        anchors_per_label: The number of pseudo-labels that balance each biased label.
        max_anchor_count: The limit on their total.
    """

    prior_label_count: float = 20
    selection_widening: float = 1.5
    max_kernel_labels: int = 1000
    pseudo_label_count: float = 10
    kernel_rate: float = 0.5
    nuisance_ratio: float = 0.3
    distillation_ridge: float = 0.01
    distillation_iterations: int = 40
    distilled_class_count: int = 256
    margin: float = 0.2
    margin_ridge: float = 0.05
    max_error_rate: float = 0.6
    min_representative_count: int = 15
    min_correction_count: int = 40
    significance: float = 0.05
    anchors_per_label: int = 10
    max_anchor_count: int = 400


@dataclass(frozen=True)
class OpenSetConfig:
    """Hyperparameters for detecting rows of unknown classes.

    Attributes:
        reference_quantile: A row's top logit is measured relative to this quantile of its class.
        bimodal_threshold: The largest relative logit that is rejected if the logits are bimodal.
        unimodal_threshold: The same if they are not.
        min_bimodality: The fraction of variance that Otsu's split must explain. Splitting one
            Gaussian explains 0.64.
        round_count: The number of rounds that refine the detector.
        floor_logit: The unknown output on a known row, relative to the median top logit.
        unknown_logit: The same on an unknown row.
    """

    reference_quantile: float = 0.85
    bimodal_threshold: float = 0.64
    unimodal_threshold: float = 0.3
    min_bimodality: float = 0.75
    round_count: int = 4
    floor_logit: float = 0.2
    unknown_logit: float = 1.4


@dataclass(frozen=True)
class AutoConfig:
    """All hyperparameters of `auto`. One set serves every data set and backbone.

    Attributes:
        source: For training.
        outliers: For the rows that adaptation ignores or rejects.
        graph: For the target's ridge regression, neighbor graph and distances.
        views: For weighting the views.
        self_training: For adapting under one class prior.
        priors: For proposing and averaging over class priors.
        open_set: For `unknown=True`.
        few_shot: For target labels.
        estimate: For the accuracy estimate, which also sets the temperature.
    """

    source: SourceConfig = SourceConfig()
    outliers: OutlierConfig = field(default_factory=OutlierConfig)
    graph: GraphConfig = field(default_factory=GraphConfig)
    views: ViewConfig = ViewConfig()
    self_training: SelfTrainingConfig = SelfTrainingConfig()
    priors: PriorConfig = PriorConfig()
    open_set: OpenSetConfig = OpenSetConfig()
    few_shot: FewShotConfig = FewShotConfig()
    estimate: EstimateConfig = field(default_factory=EstimateConfig)


AUTO_CONFIG = AutoConfig()
