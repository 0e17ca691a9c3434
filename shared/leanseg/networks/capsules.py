"""3D convolutional capsules with dynamic routing (Tran, Vo-Ho and Le, ICPR 2022)."""

import torch
from torch import nn

_MIN_LENGTH = 1e-8


def compute_length(vectors: torch.Tensor, dim: int) -> torch.Tensor:
    """Return the Euclidean length along ``dim``, clamped so that a zero vector has a finite gradient."""
    return vectors.square().sum(dim, keepdim=True).clamp(min=_MIN_LENGTH**2).sqrt()


def squash_vectors(vectors: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """Scale each vector along ``dim`` from length n to n² / (1 + n²)."""
    length = compute_length(vectors, dim)
    return vectors * (length / (1 + length.square()))


def route_votes(votes: torch.Tensor, bias: torch.Tensor, num_iterations: int) -> torch.Tensor:
    """Route votes to the output capsules by cosine agreement.

    Vote lengths are computed once, so each iteration normalizes only the sums. The first iteration is a plain sum.

    Args:
        votes: ``(batch, input_types, output_types, capsule_dim, voxels)``.
        bias: ``(output_types, capsule_dim)``.
        num_iterations: the number of routing iterations.

    Returns:
        Capsules ``(batch, output_types, capsule_dim, voxels)``.
    """
    bias = bias[..., None]
    vote_sum = votes.sum(1) / votes.shape[2] + bias
    inverse_length = 1 / compute_length(votes, 3) if num_iterations > 1 else votes
    agreement: torch.Tensor | float = 0.0
    for _ in range(num_iterations - 1):
        direction = vote_sum / compute_length(vote_sum, 2)
        agreement = logits = (votes * direction[:, None]).sum(3, keepdim=True) * inverse_length + agreement
        vote_sum = (logits.softmax(2) * votes).sum(1) + bias
    return squash_vectors(vote_sum, 2)


class CapsuleLayer(nn.Module):
    """A 3 x 3 x 3 convolutional capsule layer. Channel ``type * capsule_dim + a`` holds component ``a`` of a capsule.

    Args:
        input_shape, output_shape: ``(num_types, capsule_dim)``.
        num_iterations: the number of routing iterations.
        shared_votes: whether all input types share one vote convolution.
        weight_std: the standard deviation of the initial vote weights. ``None`` keeps PyTorch's initialization.
    """

    def __init__(
        self,
        input_shape: tuple[int, int],
        output_shape: tuple[int, int],
        stride: int = 1,
        num_iterations: int = 3,
        shared_votes: bool = True,
        weight_std: float | None = 0.1,
    ) -> None:
        super().__init__()
        self.input_shape, self.output_shape, self.num_iterations = input_shape, output_shape, num_iterations
        groups = 1 if shared_votes else input_shape[0]
        self.votes = nn.Conv3d(
            groups * input_shape[1], groups * output_shape[0] * output_shape[1], 3, stride, 1, groups=groups
        )
        self.bias = nn.Parameter(torch.full(output_shape, 0.1))
        if weight_std:
            nn.init.normal_(self.votes.weight, std=weight_std)

    def forward(self, capsules: torch.Tensor) -> torch.Tensor:
        batch_size = capsules.shape[0]
        votes = self.votes(capsules.reshape(-1, self.votes.in_channels, *capsules.shape[2:]))
        spatial_size = votes.shape[2:]
        votes = votes.to(self.bias.dtype).reshape(batch_size, self.input_shape[0], *self.output_shape, -1)
        return route_votes(votes, self.bias, self.num_iterations).reshape(batch_size, -1, *spatial_size)
