"""The analyses in Figures 2 to 5 of arXiv 2103.11642, on any data set.

Each compares an adapted head without BN2 to one with it, as a plot and as a metric for each claim.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch
from matplotlib import color_sequences
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score

from bnc._utils.files import PathLike
from bnc._utils.logging import track_progress
from bnc.benchmark.protocol import Domain, Shift, list_shifts
from bnc.benchmark.tables import format_markdown_table
from bnc.methods.paper import BncMethod, load_batch
from bnc.outputs.overwrite import FIGURE_METADATA, check_output, write_output

_MAX_ROW_COUNT = 3000

# By metric: the claim for BN2, the metric's description, and whether BN2 should increase it.
_CLAIMS = {
    "channel_std": ("Figure 2: narrower channels", "standard deviation", False),
    "channel_distance": ("Figure 2: channels less alike", "distance between them", True),
    "wrong_logit_std": ("Figure 3: narrower wrong-class scores", "standard deviation", False),
    "logit_overlap": ("Figure 3: true and wrong scores overlap less", "shared area", False),
    "weight_magnitude": ("Figure 4: smaller FC2 weights", "mean magnitude", False),
    "weight_sparsity": ("Figure 4: sparser FC2 weights", "fraction under 0.01", True),
    "silhouette": ("Figure 5: classes further apart", "silhouette", True),
}

type Findings = dict[str, np.ndarray]
"""By metric, its values without and with BN2 for each shift and seed; shape `(run_count, 2)`."""


def draw_figures(domains: Sequence[Domain], directory: PathLike, *, seeds: int = 3) -> Findings:
    """Plot the first shift and seed, and measure each claim on all of them.

    Args:
        domains: Two or more domains.
        directory: Where to write the four PNG files.
        seeds: The number of seeds.

    Returns:
        The value of each metric in each run.

    Raises:
        BncError: If two domains are incompatible, or a figure cannot be written.
    """
    runs = list(product(list_shifts(domains), range(seeds)))
    findings = {name: np.empty((len(runs), 2)) for name in _CLAIMS}
    with track_progress("Analysing BN2", len(runs), "runs") as advance:
        for index, (shift, seed) in enumerate(runs):
            snapshots = {
                "without BN2": _capture_snapshot(shift, seed, bn2=False),
                "with BN2": _capture_snapshot(shift, seed, bn2=True),
            }
            for column, snapshot in enumerate(snapshots.values()):
                for name, value in _compute_metrics(snapshot).items():
                    findings[name][index, column] = value
            if index == 0:
                _save_figures(snapshots, shift.name, directory)
            advance(1)
    return findings


def format_findings(findings: Findings) -> str:
    """Tabulate the paper's claims.

    Args:
        findings: The result of `draw_figures`.

    Returns:
        A Markdown table of each metric's means, and the number of runs in which its claim holds.
    """
    body = []
    for name, values in findings.items():
        claim, description, should_increase = _CLAIMS[name]
        without_bn2, with_bn2 = values.T
        holds = with_bn2 > without_bn2 if should_increase else with_bn2 < without_bn2
        means = f"{without_bn2.mean():#.3g}", f"{with_bn2.mean():#.3g}"
        body.append([claim, description, *means, f"{holds.sum()} of {len(holds)} runs"])
    header = ["claim for BN2", "measure", "without", "with", "holds in"]
    return format_markdown_table("The paper's claims, as means over shifts and seeds", header, body)


def check_figure_directory(directory: PathLike) -> None:
    """Validate the output paths of `draw_figures`.

    Args:
        directory: Where the figures will be written.

    Raises:
        BncError: If a figure could not be written, or would replace a file that is not a figure.
    """
    for file_name in _FIGURES:
        check_output(Path(directory, file_name), "figure")


@dataclass(frozen=True)
class _Snapshot:
    """An adapted head's weights, and its activations on a sample of the target.

    Attributes:
        labels: The true class of each sampled row.
        fc2_outputs: Shape `(row_count, class_count)`.
        logits: The same after BN2, if the head has it.
        fc1_weights: Flattened.
        fc2_weights: Flattened.
    """

    labels: np.ndarray
    fc2_outputs: np.ndarray
    logits: np.ndarray
    fc1_weights: np.ndarray
    fc2_weights: np.ndarray


def _capture_snapshot(shift: Shift, seed: int, *, bn2: bool) -> _Snapshot:
    method, target = BncMethod(bn2=bn2), shift.target.features[shift.indices]
    network = method.adapt_network(method.train(shift.source_data, seed), target, seed)
    network.eval().requires_grad_(False)
    sample = np.random.default_rng(seed).permutation(len(target))[:_MAX_ROW_COUNT]
    fc2_outputs = []
    network.fc2.register_forward_hook(lambda _layer, _inputs, output: fc2_outputs.append(output))
    logits = network(load_batch(target, torch.from_numpy(sample))).numpy()
    weights = (layer.weight.numpy().ravel() for layer in (network.fc1, network.fc2))
    return _Snapshot(shift.labels[sample], fc2_outputs[0].numpy(), logits, *weights)


def _compute_metrics(snapshot: _Snapshot) -> dict[str, float]:
    labels, logits = snapshot.labels, snapshot.logits
    channel_std = snapshot.fc2_outputs.std(axis=0).mean()
    # The earth mover's distance from a channel's distribution to that of the mean channel.
    quantiles = np.sort(snapshot.fc2_outputs, axis=0)
    channel_distance = np.abs(quantiles - quantiles.mean(axis=1, keepdims=True)).mean()
    true, wrong = _split_by_true_class(logits, labels)
    edges = np.histogram_bin_edges(logits, 50)
    histograms = (np.histogram(values, edges)[0] / len(values) for values in (true, wrong))
    # The silhouette is undefined for one class, and for one row per class.
    has_silhouette = 1 < len(np.unique(labels)) < len(labels)
    return {
        "channel_std": channel_std,
        "channel_distance": channel_distance / max(channel_std, 1e-12),
        "wrong_logit_std": wrong.std(),
        "logit_overlap": np.minimum(*histograms).sum(),
        "weight_magnitude": np.abs(snapshot.fc2_weights).mean(),
        "weight_sparsity": np.mean(np.abs(snapshot.fc2_weights) < 0.01),
        # Measured on the logits, because t-SNE distorts distances.
        "silhouette": silhouette_score(logits, labels) if has_silhouette else 0.0,
    }


def _split_by_true_class(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's logit for its true class, and all the other logits."""
    is_true = np.arange(logits.shape[1]) == labels[:, None]
    return logits[is_true], logits[~is_true]


def _save_figures(snapshots: dict[str, _Snapshot], shift_name: str, directory: PathLike) -> None:
    for file_name, (title, height, plot) in _FIGURES.items():
        figure = Figure(figsize=(8, height), layout="constrained")
        figure.suptitle(f"{title}: {shift_name}", parse_math=False)
        plot(figure, snapshots)
        with write_output(Path(directory, file_name), "figure") as temporary_path:
            figure.savefig(temporary_path, dpi=100, metadata=FIGURE_METADATA)


def _plot_channels(figure: Figure, snapshots: dict[str, _Snapshot]) -> None:
    row = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (title, snapshot) in zip(row, snapshots.items(), strict=True):
        channels = enumerate(snapshot.fc2_outputs.T[:4], start=1)
        groups = {f"channel {number}": values for number, values in channels}
        _plot_histograms(axes, groups, title, "FC2 output")


def _plot_logits(figure: Figure, snapshots: dict[str, _Snapshot]) -> None:
    grid = figure.subplots(2, 2, sharex=True, sharey=True)
    for column, (title, snapshot) in zip(grid.T, snapshots.items(), strict=True):
        layers = {"FC2 output": snapshot.fc2_outputs, "softmax input": snapshot.logits}
        for axes, (layer, values) in zip(column, layers.items(), strict=True):
            true, wrong = _split_by_true_class(values, snapshot.labels)
            _plot_histograms(axes, {"true class": true, "other classes": wrong}, title, layer)


def _plot_weights(figure: Figure, snapshots: dict[str, _Snapshot]) -> None:
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    fc1_weights = {title: snapshot.fc1_weights for title, snapshot in snapshots.items()}
    fc2_weights = {title: snapshot.fc2_weights for title, snapshot in snapshots.items()}
    _plot_histograms(left, fc1_weights, "FC1", "weight")
    _plot_histograms(right, fc2_weights, "FC2", "weight")


def _plot_tsne(figure: Figure, snapshots: dict[str, _Snapshot]) -> None:
    palette = np.array([*color_sequences["tab20"], *color_sequences["tab20b"]])
    for axes, (title, snapshot) in zip(figure.subplots(1, 2), snapshots.items(), strict=True):
        points = snapshot.logits[:, :2]
        if len(np.unique(snapshot.logits, axis=0)) > 2:  # t-SNE needs three distinct points.
            tsne = TSNE(perplexity=min(30, len(points) / 3), random_state=0)
            points = tsne.fit_transform(snapshot.logits)
        axes.scatter(*points.T, s=9, c=palette[snapshot.labels % len(palette)], linewidths=0)
        axes.set(title=title, xticks=[], yticks=[], xlabel="a colour for each true class")


def _plot_histograms(axes: Axes, groups: dict[str, np.ndarray], title: str, xlabel: str) -> None:
    edges = np.histogram_bin_edges(np.concatenate(list(groups.values())), 60)
    for label, values in groups.items():
        density = np.histogram(values, edges, density=True)[0]
        outline = axes.stairs(density, edges, label=label, linewidth=1.2)
        axes.stairs(density, edges, fill=True, alpha=0.15, color=outline.get_edgecolor())
    axes.set(title=title, xlabel=xlabel, ylabel="density")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelbottom=True)
    axes.legend(frameon=False, fontsize="small")


# By file name: the title, the height in inches, and the function that plots it.
_FIGURES = {
    "figure-2-channels.png": ("FC2's first four channels", 3.0, _plot_channels),
    "figure-3-scores.png": ("Scores of the true class and the others", 6.0, _plot_logits),
    "figure-4-weights.png": ("Trained weights", 3.0, _plot_weights),
    "figure-5-tsne.png": ("t-SNE of the softmax inputs", 4.2, _plot_tsne),
}
