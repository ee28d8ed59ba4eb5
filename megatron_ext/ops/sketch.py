"""A CountSketch: a short random linear image of a long vector, which keeps its inner products with others."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor


def count_sketch(pieces: Sequence[Tensor], size: int, seed: int) -> Tensor:
    """Returns the sketch, [at most `size`] in fp32, of the vector that these flat tensors make end to end.

    The vector is cut into runs of `size`. Each element gets a random sign and each run a random rotation, and the runs
    are summed. For vectors a and b of one layout, under one seed, the sketches' inner product has the mean <a, b> and
    a variance of at most (|a|² |b|² + <a, b>²) / size. It is exact for vectors of up to `size` elements.
    """
    size = min(size, sum(map(len, pieces)))
    if not size:
        return torch.zeros(0)
    device = pieces[0].device
    signs = torch.Generator(device).manual_seed(seed)
    rotations = random.Random(seed)
    # What a rotation moves past the end lands in the second half.
    unwrapped = torch.zeros(2 * size, dtype=torch.float32, device=device)
    rotation = 0
    position = 0
    for piece in pieces:
        while len(piece):
            run, piece = piece[: size - position], piece[size - position :]
            sign = torch.randint(2, run.shape, generator=signs, device=device, dtype=torch.float32).mul_(2).sub_(1)
            unwrapped[rotation + position :][: len(run)].addcmul_(run, sign)
            position = (position + len(run)) % size
            if not position:
                rotation = rotations.randrange(size)
    return unwrapped.view(2, size).sum(0)
