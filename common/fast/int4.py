"""The lossy 4-bit rung. At batch 1 a step takes as long as reading its weights, so only fewer bytes can speed it up."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.fast import int8, native, structs
from common.fast.calibration import Inputs, own_text, typical_inputs
from common.fast.linear import NarrowLinear
from common.fast.model import FastDecoder, RungUnavailable

GROUP = 32  # weights of a row that share a scale
PANEL = 16  # rows that are stored together
BALANCE = 0.5  # the power of a feature's spread by which its weights are enlarged before rounding
DIVISORS = (-8.0, -7.0, -7.5, -8.5, -9.0)  # the steps that are tried for a group: its extreme weight over one of these
_WEIGHTS_AT_A_TIME = 1 << 17  # few enough to stay in the processor's cache
_STAY_AT_8_BITS = ("out_head", "up_key", "up_value")  # the head is too sensitive; latent attention reads the others


class Int4Linear(NarrowLinear):
    """weight = levels * group_scales * input_scales. Int4Units in kernels/panels.h has the layout."""

    group_scales: Tensor
    input_scales: Tensor

    def __init__(
        self, levels: Tensor, group_scales: Tensor, input_scales: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> None:
        rows, columns = levels.shape
        nibbles = (levels + 8).to(torch.uint8).view(rows // PANEL, PANEL, columns // 8, 2, 4).transpose(1, 2)
        packed = nibbles[..., 0, :] | nibbles[..., 1, :] << 4  # [panels, lines, PANEL, 4]
        super().__init__(packed.reshape(rows, -1), bias, dtype=dtype)
        self.in_features = columns
        self.register_buffer("group_scales", group_scales.view(rows // PANEL, PANEL, -1).mT.contiguous())
        self.register_buffer("input_scales", input_scales)
        self.bind()

    @property
    def weight(self) -> Tensor:
        packed = self.stored.view(-1, self.in_features // 8, PANEL, 4).transpose(1, 2)
        levels = torch.stack([packed & 15, packed >> 4], dim=-2).float() - 8
        groups = levels.reshape(self.out_features, -1, GROUP) * self.group_scales.mT.flatten(0, 1)[..., None]
        return (groups.flatten(1) * self.input_scales).to(self.dtype)

    def bind(self) -> None:
        self.matrix = structs.Matrix(
            weight=self.stored.data_ptr(),
            bias=native.address(self.bias),
            rows=self.out_features,
            cols=self.in_features,
            type=native.INT4,
            group_scales=self.group_scales.data_ptr(),
            input_scales=self.input_scales.data_ptr(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.native_product(x) if self.can_be_native(x) else F.linear(x, self.weight, self.bias)


def quantise(weight: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, n] -> levels from -8 to 7, and bfloat16 scales [rows, n / GROUP].

    Each group takes the step with the least squared error, where column i counts `importance[i]` times.
    """
    groups = weight.unflatten(1, (-1, GROUP))
    importance = importance.view(-1, GROUP)
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(highest > -lowest, highest, lowest)  # it gets the negative side, which has one level more
    extreme = torch.where(extreme.abs() < 1e-20, 1e-20, extreme)
    weighted = groups * importance
    steps, gains = [], []
    for divisor in DIVISORS:
        levels = (groups * (divisor / extreme)).round_().clamp_(-8, 7)
        overlap = (levels * weighted).sum(-1)
        step = overlap / levels.square_().mul_(importance).sum(-1)  # the least-squares step for these levels
        steps.append(step)
        gains.append(step * overlap)  # by how much it lowers the error from that of all zeros
    best = torch.stack(gains).nan_to_num(0).max(0, keepdim=True).indices
    scales = torch.stack(steps).gather(0, best)[0].nan_to_num(0).bfloat16()
    levels = (groups / scales[..., None]).nan_to_num_(0).round_().clamp_(-8, 7)
    return levels.flatten(1).to(torch.int8), scales


def rounded(linear: nn.Linear, inputs: Inputs) -> Int4Linear:
    """As in AWQ, the weights of a feature that varies much are enlarged first, so that they are rounded more finely.

    As with 8 bits, the rounding's mean effect moves into the bias.
    """
    variance = inputs.variance + 0.01 * inputs.variance.mean() + 1e-20
    input_scales = (variance / variance.mean()) ** (-BALANCE / 2)
    importance = variance * input_scales.square()
    mean = inputs.mean * input_scales
    all_levels, all_scales, mean_errors = [], [], []
    for rows in linear.weight.split(max(1, _WEIGHTS_AT_A_TIME // linear.in_features)):
        rows = rows / input_scales
        levels, scales = quantise(rows, importance / importance.mean())
        all_levels.append(levels)
        all_scales.append(scales)
        kept = levels.unflatten(1, (-1, GROUP)) * scales.float()[..., None]
        mean_errors.append((rows - kept.flatten(1)) @ mean)
    bias = int8.corrected_bias(linear, mean_errors)
    return Int4Linear(torch.cat(all_levels), torch.cat(all_scales), input_scales, bias, linear.weight.dtype)


def quantise_to_4_bits(model: FastDecoder) -> None:
    if model.device.type != "cpu" or model.dtype not in native.FLOAT_TYPES:
        raise RungUnavailable("it is for a CPU, in 32 or 16 bits")
    if "int8_weights" in model.rungs:
        raise RungUnavailable("the weights have 8 bits already")
    native.library()  # torch alone would widen every matrix at every step
    inputs = typical_inputs(model, own_text(model))
    names = {module: name for name, module in model.named_modules()}

    def narrowed(linear: nn.Linear) -> NarrowLinear:
        fits = linear.out_features % PANEL == 0 and linear.in_features % GROUP == 0
        if fits and not names[linear].endswith(_STAY_AT_8_BITS):
            return rounded(linear, inputs[linear])
        return int8.rounded(linear, inputs[linear])

    model.replace_linears(narrowed)
