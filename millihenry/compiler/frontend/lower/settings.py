"""The options that lowering obeys."""

import enum
from dataclasses import dataclass
from typing import Literal


class Layout(enum.Enum):
    """The strides that a custom operator or a user's Triton kernel is given its tensors with."""

    flexible_layout = "flexible_layout"  # any
    needs_fixed_stride_order = "needs_fixed_stride_order"  # ordered as eager's are
    needs_contiguous_strides = "needs_contiguous_strides"  # row-major, without gaps
    needs_exact_strides = "needs_exact_strides"  # eager's


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`Options` describes them."""

    fallback: Literal["allow", "error"] = "allow"
    contractions: Literal["auto", "library", "generated"] = "auto"
    split_k: bool | None = None
    batch_invariant: bool = False
    triton_kernel_layout: Layout = Layout.needs_exact_strides
    custom_op_layout: Layout = Layout.needs_exact_strides

    @property
    def generates_products(self) -> bool:
        """Without split-K, a row's result must not depend on the batch. That is left to the library, unless
        we are asked to promise it.
        """
        if self.batch_invariant:
            return True
        return self.contractions == "generated" or (self.contractions == "auto" and self.split_k is not False)
