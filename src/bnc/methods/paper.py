"""The batch normalization classifier of Behrend and Robinson (arXiv 2103.11642).

Minimize cross-entropy on the source, then entropy on the target. The last batch norm (BN2) gives
every class's logit the same variance over a batch, so the predictions cannot collapse onto a few
classes. That amounts to assuming a uniform class prior on the target.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bnc.head import Activation, Head, Layer
from bnc.methods.base import AdaptationResult, Method, SourceData, TargetData, Weights
from bnc.nn import BNCHead, entropy


@dataclass(frozen=True)
class BncMethod(Method[Weights]):
    """The source-free method `bnc`, and its ablation `no-bn`. The defaults are the paper's recipe.

    Each phase trains every parameter with a new Adam optimizer, in training mode: with dropout and
    batch statistics.

    Attributes:
        bn2: Whether the network ends in batch normalization. False gives `no-bn`.
        epoch_count: The number of epochs in each phase.
        batch_size: Rows per step. The last, shorter batch of an epoch is kept.
        learning_rate: Adam's learning rate.
    """

    bn2: bool = True
    epoch_count: int = 5
    batch_size: int = 256
    learning_rate: float = 1e-3

    def train(self, source: SourceData, seed: int) -> Weights:
        """Minimize cross-entropy on the source.

        Args:
            source: The labelled features.
            seed: Seeds the initialization, the batch order and dropout.

        Returns:
            The state dictionary of a `BNCHead`.
        """
        with seed_torch(seed):
            network = BNCHead(source.features.shape[1], source.class_count, bn2=self.bn2)
            optimizer = torch.optim.Adam(network.parameters(), lr=self.learning_rate)
            labels = torch.tensor(source.labels, dtype=torch.long)
            for batch in self._iterate_batches(len(labels)):
                logits = network(load_batch(source.features, batch))
                step_optimizer(optimizer, cross_entropy(logits, labels[batch]))
        return get_state(network)

    def adapt_network(self, state: Weights, features: np.ndarray, seed: int) -> BNCHead:
        """Minimize entropy on the target.

        Args:
            state: The result of `train`. It is not modified.
            features: The unlabelled target, of shape `(row_count, feature_count)`.
            seed: Seeds the batch order and dropout.

        Returns:
            The adapted network.
        """
        network = _load_network(state)
        with seed_torch(seed):
            optimizer = torch.optim.Adam(network.parameters(), lr=self.learning_rate)
            for batch in self._iterate_batches(len(features)):
                logits = network(load_batch(features, batch))
                step_optimizer(optimizer, entropy(logits))
        return network

    def adapt(self, state: Weights, target: TargetData, seed: int) -> AdaptationResult:
        """Run `adapt_network`, and convert the network to arrays.

        Args:
            state: The result of `train`. It is not modified.
            target: The target. Its labels are not used.
            seed: Seeds the batch order and dropout.

        Returns:
            The adapted head, which predicts with the running statistics.
        """
        return AdaptationResult(_convert_to_head(self.adapt_network(state, target.features, seed)))

    def build_head(self, state: Weights) -> Head:
        """Convert the trained network to arrays.

        Args:
            state: The result of `train`.

        Returns:
            The unadapted head.
        """
        return _convert_to_head(_load_network(state))

    def _iterate_batches(self, row_count: int) -> Iterator[Tensor]:
        """Yield the row indices of every step in one phase."""
        for _ in range(self.epoch_count):
            yield from torch.randperm(row_count).split(self.batch_size)


class CotrainedMethod(BncMethod):
    """The paper's co-trained variant: a single phase on the source and the target together.

    Attributes:
        needs_target: True, since `train` reads `source.target`.
    """

    needs_target = True

    def train(self, source: SourceData, seed: int) -> Weights:
        """Minimize a source batch's cross-entropy plus a random target batch's entropy.

        Args:
            source: The labelled features, with the unlabelled `source.target`.
            seed: Seeds the initialization, the batches and dropout.

        Returns:
            The state dictionary of a `BNCHead`, and `target_mean`, which identifies the target.
        """
        assert source.target is not None
        with seed_torch(seed):
            network = BNCHead(source.features.shape[1], source.class_count, bn2=self.bn2)
            optimizer = torch.optim.Adam(network.parameters(), lr=self.learning_rate)
            labels = torch.tensor(source.labels, dtype=torch.long)
            for batch in self._iterate_batches(len(labels)):
                target_batch = torch.randperm(len(source.target))[: self.batch_size]
                # Separate forward passes normalize each domain by its own statistics.
                logits = network(load_batch(source.features, batch))
                target_logits = network(load_batch(source.target, target_batch))
                loss = cross_entropy(logits, labels[batch]) + entropy(target_logits)
                step_optimizer(optimizer, loss)
        return get_state(network) | {"target_mean": _compute_mean(source.target)}

    def adapt(self, state: Weights, target: TargetData, seed: int) -> AdaptationResult:
        """Run the source-free phase, unless `train` has already seen this target.

        Args:
            state: The result of `train`. It is not modified.
            target: The target. Its labels are not used.
            seed: Seeds the batch order and dropout.

        Returns:
            The adapted head.
        """
        if np.allclose(_compute_mean(target.features), state["target_mean"], rtol=1e-4, atol=1e-6):
            return AdaptationResult(self.build_head(state))
        return super().adapt(state, target, seed)


def _load_network(state: Weights) -> BNCHead:
    feature_count, class_count = state["fc1.weight"].shape[1], len(state["fc2.weight"])
    with seed_torch(0):  # Initialization would advance the caller's random state.
        network = BNCHead(feature_count, class_count, bn2="bn2.bias" in state)
        load_state(network, state)
    return network


def _convert_to_head(network: BNCHead) -> Head:
    last = fold_linear(network.fc2, before=network.bn1, after=network.bn2, activation="leaky_relu")
    return Head((fold_linear(network.fc1), last))


def _compute_mean(features: np.ndarray) -> np.ndarray:
    return np.asarray(features).mean(axis=0, dtype=np.float64).astype(np.float32)


# The rest converts between NumPy and PyTorch, and is shared with `bnc.methods.shot`.


@contextmanager
def seed_torch(seed: int) -> Iterator[None]:
    """Seed PyTorch and enable gradients, then restore the caller's random state and gradient mode.

    Args:
        seed: The seed of the CPU generator.

    Yields:
        None.
    """
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(int(seed))
        yield


def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Backpropagate `loss` and update the parameters.

    Args:
        optimizer: Holds the parameters.
        loss: A scalar.
    """
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def load_batch(features: np.ndarray, indices: Tensor) -> Tensor:
    """Copy one batch, so that a memory map is never read whole.

    Args:
        features: Shape `(row_count, feature_count)`.
        indices: The rows of the batch.

    Returns:
        Shape `(len(indices), feature_count)`, in PyTorch's default dtype.
    """
    return torch.from_numpy(np.asarray(features)[indices.numpy()]).to(torch.get_default_dtype())


def get_state(network: nn.Module) -> Weights:
    """Get a state dictionary as arrays.

    Args:
        network: A module on the CPU.

    Returns:
        Its parameters and buffers by name. These names are keys of the model file.
    """
    return {name: tensor.numpy() for name, tensor in network.state_dict().items()}


def load_state(network: nn.Module, state: Weights) -> None:
    """Copy arrays into a module's parameters and buffers.

    Args:
        network: The module to overwrite.
        state: The result of `get_state`. Further keys are ignored.
    """
    network.load_state_dict({name: torch.tensor(state[name]) for name in network.state_dict()})


@torch.no_grad()
def fold_linear(
    linear: nn.Linear,
    *,
    before: nn.Module | None = None,
    after: nn.Module | None = None,
    activation: Activation = "identity",
) -> Layer:
    """Fold the adjacent batch norms, in evaluation mode, into a linear layer.

    Args:
        linear: The layer to convert.
        before: The module on its input. It is ignored unless it is a `BatchNorm1d`.
        after: The module on its output, likewise.
        activation: Applied to the input, ahead of `before`.

    Returns:
        The equivalent layer, in float32.
    """
    weight, bias = linear.weight.detach().T, linear.bias.detach()
    if isinstance(before, nn.BatchNorm1d):
        scale, shift = _compute_scale_and_shift(before)
        weight, bias = scale[:, None] * weight, shift @ weight + bias
    if isinstance(after, nn.BatchNorm1d):
        scale, shift = _compute_scale_and_shift(after)
        weight, bias = weight * scale, bias * scale + shift
    return Layer(weight.float().numpy().copy(), bias.float().numpy().copy(), activation)


def _compute_scale_and_shift(norm: nn.BatchNorm1d) -> tuple[Tensor, Tensor]:
    scale = (norm.running_var + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    return scale, norm.bias - norm.running_mean * scale
