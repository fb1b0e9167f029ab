"""A Linear whose weight stays narrow in memory: 16 bits as it came, or 8 with a scale for each row."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.fast import native

FEW_ROWS = 12  # up to here a product is bound by reading the weights, and the native loop wins
LARGEST_BATCH = 64  # up to here it wins too, unless it leaves the CPU's bfloat16 units idle
NARROWEST_TO_ROUND = 256  # features. With fewer, rounding an input takes as long as it saves
BLOCK = 1 << 22  # weights widened at a time, so that no wide copy of a whole matrix exists


def matmul_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """A CPU without 16-bit units emulates them, several times slower than it multiplies in float32."""
    if device.type != "cpu" or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()):
        return dtype
    return torch.float32


class NarrowLinear(nn.Module):
    stored: Tensor
    scale: Tensor | None
    bias: Tensor | None

    def __init__(
        self, weight: Tensor, bias: Tensor | None, scale: Tensor | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.register_buffer("stored", weight.detach().contiguous())
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.register_buffer("scale", scale)
        self.dtype = dtype  # of the weight before it was rounded to 8 bits
        self.matrix: native.Matrix | None = None
        self.rounds_inputs = False  # whether many tokens at once are multiplied in the weight's own type

    @property
    def weight(self) -> Tensor:
        """For a part that reads the matrix itself, as latent attention does. From 8 bits it is widened each time."""
        return self.stored if self.scale is None else (self.stored * self.scale[:, None]).to(self.dtype)

    def bind(self) -> None:
        """From now on, products with few rows run in the native loop."""
        scale = None if self.scale is None else self.scale.float().contiguous()
        bias = None if self.bias is None else self.bias.float().contiguous()
        self.bound = [self.stored, scale, bias]  # kept alive, since the struct holds only their addresses
        addresses = map(native.address, self.bound)
        self.matrix = native.Matrix(*addresses, *self.stored.shape, native.TYPES[self.stored.dtype], self.rounds_inputs)

    def round_inputs(self) -> None:
        """From now on, the native loop multiplies many tokens at once in the weight's own type, which is quicker."""
        self.rounds_inputs = self.in_features >= NARROWEST_TO_ROUND and self.in_features % 64 == 0

    def can_be_native(self, x: Tensor) -> bool:
        fits = x.is_cpu and x.dtype in native.FLOAT_TYPES and x.shape[-1] == self.in_features
        return fits and self.matrix is not None

    def native_product(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        out = x.new_empty(*x.shape[:-1], self.out_features)
        tokens = x.numel() // self.in_features
        native.library().apply_linear(
            self.matrix, x.data_ptr(), out.data_ptr(), tokens, native.TYPES[x.dtype], torch.get_num_threads()
        )
        return out

    def _native_is_faster(self, x: Tensor) -> bool:
        tokens = x.numel() // self.in_features
        if self.rounds_inputs:
            return self.scale is not None or tokens <= LARGEST_BATCH
        return tokens <= FEW_ROWS

    def forward(self, x: Tensor) -> Tensor:
        if self.can_be_native(x) and self._native_is_faster(x):
            return self.native_product(x)
        if torch.compiler.is_compiling() and self.scale is not None:  # the compiler fuses the widening into the sum
            out = (x.float().unsqueeze(-2) * self.stored).sum(-1) * self.scale
            if self.bias is not None:
                out = out + self.bias
            return out.to(x.dtype)
        dtype = matmul_dtype(x.dtype, x.device)
        if self.stored.dtype == dtype:
            return F.linear(x, self.stored, self.bias)
        wide = x.to(dtype)
        n_rows = max(1, BLOCK // self.in_features)
        blocks = [self._block(wide, slice(row, row + n_rows)) for row in range(0, self.out_features, n_rows)]
        out = torch.cat(blocks, dim=-1) if len(blocks) > 1 else blocks[0]
        return out.to(x.dtype)

    def _block(self, x: Tensor, rows: slice) -> Tensor:
        if self.matrix is not None and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16):
            weight = torch.empty_like(self.stored[rows], dtype=x.dtype)
            native.library().widen_rows(
                self.matrix, rows.start, len(weight), weight.data_ptr(), native.TYPES[x.dtype], torch.get_num_threads()
            )
        else:
            weight = self.stored[rows].to(x.dtype)
            if self.scale is not None:
                weight *= self.scale[rows, None].to(x.dtype)
        return F.linear(x, weight, None if self.bias is None else self.bias[rows].to(x.dtype))
