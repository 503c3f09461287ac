"""Winograd's convolution (Lavin and Gray, 2016), which needs a quarter of the multiplications.

Each tile of the input and each kernel is read as a polynomial, and evaluated at a few points. There
a convolution is one product for each point, and interpolation gives the output. All of these are
matrix products, so autograd derives backward passes that save as much.
"""

import math
from functools import cache

import torch
from torch import Tensor

TILE = 4  # the side of an output tile; a larger one loses more digits
POINTS = 0, 1, -1, 2, -2, 0.5, -0.5  # with the point at infinity, enough for 5 x 5 kernels
LEAST_IMAGES = 8  # memory is measured by comparing passes of 2 and 4, which must take one route
# What the transforms cost for each transformed value, in multiplications of the direct method.
FEATURE_COST, KERNEL_COST = 90, 40
WEIGHT_GRADIENT_GAIN = 1.3  # the direct one is slow, and ours reuses the transformed input


def is_quicker(images: Tensor, weight: Tensor) -> bool:
    """Judge by the shapes, since a timing would not choose the same in every run."""
    (count, _, height, width), (outputs, inputs, *kernel) = images.shape, weight.shape
    if kernel not in ([3, 3], [5, 5]) or count < LEAST_IMAGES:
        return False
    tiles = count * math.ceil(height / TILE) * math.ceil(width / TILE)
    transforms = (inputs + outputs) * (FEATURE_COST + max(height, width))
    at_each_point = tiles * (inputs * outputs + transforms) + KERNEL_COST * inputs * outputs
    direct = count * height * width * weight.numel()
    gain = WEIGHT_GRADIENT_GAIN if weight.requires_grad and torch.is_grad_enabled() else 1
    return (TILE + kernel[0] - 1) ** 2 * at_each_point < gain * direct


def convolve(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `conv2d` with a stride of 1 and the padding that keeps the size, in channels-last."""
    (count, inputs, height, width), (outputs, _, kernel, _) = images.shape, weight.shape
    points, dtype = TILE + kernel - 1, images.dtype
    of_kernel = _kernel_transform(kernel, dtype)
    (of_rows, to_rows), (of_columns, to_columns) = (
        _tile_transforms(side, kernel, dtype) for side in (height, width)
    )
    of_rows, to_rows = of_rows.transpose(0, 1).flatten(0, 1), to_rows[:TILE, :, 0]
    of_columns = of_columns.flatten(0, 1).expand(points, -1, -1)
    to_columns = to_columns.flatten(1).expand(points, -1, -1)

    kernels = (of_kernel @ weight.permute(2, 3, 1, 0).reshape(kernel**2, -1)).view(
        -1, inputs, outputs
    )
    # Unlike a transposed copy, stacking gives the input its gradient in channels-last.
    pixels = torch.stack([row.transpose(0, 1) for row in images.movedim(1, 3).unbind(1)])
    strips = of_rows @ pixels.flatten(1)
    rows = []
    for strip in strips.view(-1, points, width, count * inputs).unbind():  # one row of tiles
        products = of_columns.bmm(strip).view(points**2, -1, inputs).bmm(kernels)
        columns = to_columns.bmm(products.view(points, -1, count * outputs))
        rows.append((to_rows @ columns.flatten(1)).view(-1, width, count, outputs).movedim(2, 0))
    rows[-1] = rows[-1][:, : (height - 1) % TILE + 1]
    output = torch.cat(rows, 1).movedim(3, 1)
    return output if bias is None else output.add_(bias.view(-1, 1, 1))


def _evaluation(points: int, coefficients: int) -> Tensor:
    """The Vandermonde matrix. At infinity, a polynomial's value is its leading coefficient."""
    finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64, device="cpu")
    leading = torch.eye(coefficients, dtype=torch.float64, device="cpu")[-1:]
    return torch.cat([torch.vander(finite, coefficients, increasing=True), leading])


@cache
@torch.inference_mode(False)  # a later pass may save the result for its gradient
def _kernel_transform(kernel: int, dtype: torch.dtype) -> Tensor:
    along_a_side = _evaluation(TILE + kernel - 1, kernel)
    return torch.kron(along_a_side, along_a_side).to(dtype)


@cache
@torch.inference_mode(False)
def _tile_transforms(side: int, kernel: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the maps from pixels to (point, tile) and back, which also pad and cut the tiles."""
    points, tiles, padding = TILE + kernel - 1, math.ceil(side / TILE), kernel // 2
    of_input, to_output = _evaluation(points, points).inverse().T, _evaluation(points, TILE).T
    forth = of_input.new_zeros(points, tiles, tiles * TILE + 2 * padding)
    back = to_output.new_zeros(tiles * TILE, points, tiles)
    for tile in range(tiles):
        forth[:, tile, tile * TILE : tile * TILE + points] = of_input
        back[tile * TILE : (tile + 1) * TILE, :, tile] = to_output
    return forth[..., padding : padding + side].to(dtype), back[:side].to(dtype)
