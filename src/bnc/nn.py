"""The batch normalization classifier of Behrend and Robinson (arXiv 2103.11642), in PyTorch."""

from bnc._utils.runtime import require_torch
from bnc.head import LEAKY_SLOPE

try:
    import torch
    from torch import Tensor, nn
except ModuleNotFoundError:
    require_torch("bnc.nn")
    raise


class BNCHead(nn.Module):
    """A two-layer classifier whose last operation is batch normalization (BN2).

    The layer widths, dropout rate and initialization are the paper's.

    Args:
        feature_count: The width of the input.
        class_count: The number of logits.
        bn2: False omits BN2, which is the paper's ablation.
    """

    def __init__(self, feature_count: int, class_count: int, *, bn2: bool = True) -> None:
        super().__init__()
        self.fc1 = nn.Linear(feature_count, 512)
        self.activation = nn.LeakyReLU(LEAKY_SLOPE)
        self.bn1 = _BatchNorm1d(512)
        self.dropout = nn.Dropout(0.5)
        self.fc2 = nn.Linear(512, class_count)
        self.bn2 = _BatchNorm1d(class_count, scale=False) if bn2 else nn.Identity()
        for layer in (self.fc1, self.fc2):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor) -> Tensor:
        """Compute the logits, as `cross_entropy` and `entropy` expect them.

        Args:
            features: Shape `(batch_size, feature_count)`. A `batch_size` of 1 is allowed.

        Returns:
            Shape `(batch_size, class_count)`.
        """
        hidden = self.dropout(self.bn1(self.activation(self.fc1(features))))
        return self.bn2(self.fc2(hidden))


def entropy(logits: Tensor) -> Tensor:
    """Compute the loss on unlabelled data: the mean entropy of a batch's predictions.

    Args:
        logits: Shape `(batch_size, class_count)`.

    Returns:
        A scalar, in nats.
    """
    log_probabilities = logits.log_softmax(dim=1)
    return -(log_probabilities.exp() * log_probabilities).sum(dim=1).mean()


class _BatchNorm1d(nn.BatchNorm1d):
    """`BatchNorm1d`, whose defaults are the paper's, with support for batches of one row.

    Args:
        channel_count: The width of the input.
        scale: Whether to learn a scale. The shift is always learnt.
    """

    def __init__(self, channel_count: int, *, scale: bool = True) -> None:
        super().__init__(channel_count, affine=scale)
        self.bias = nn.Parameter(torch.zeros(channel_count))

    def forward(self, inputs: Tensor) -> Tensor:
        """Normalize `inputs`, with the running statistics if the batch size is 1.

        Args:
            inputs: Shape `(batch_size, channel_count)`.

        Returns:
            The same shape.
        """
        if len(inputs) > 1 or not self.training:
            return super().forward(inputs)
        # The gradient of a single row is zero, as under true batch statistics. Otherwise it would
        # move every prediction toward that row's class.
        inputs = inputs.detach() + 0 * inputs
        return nn.functional.batch_norm(
            inputs, self.running_mean, self.running_var, self.weight, self.bias
        )
