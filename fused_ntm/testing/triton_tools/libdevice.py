"""libdevice's common functions on NumPy arrays. Triton's interpreter implements none of them."""

from collections.abc import Callable

import numpy as np
import torch

from fused_ntm.testing import _poison

_NAMES_SHARED_WITH_TORCH = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor "
    "fmod hypot isinf isnan lgamma log log10 log1p log2 pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _NAMES_SHARED_WITH_TORCH.split()},
    **{f"fast_{name}f": getattr(torch, name) for name in "cos exp log log10 log2 pow sin tan tanh".split()},  # noqa: SIM905
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    **dict.fromkeys(("finitef", "isfinited"), torch.isfinite),
    **dict.fromkeys(("div_rn", "fast_dividef"), torch.div),
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: x * y + z),
    "add_rn": torch.add,
    "sub_rn": torch.sub,
    "mul_rn": torch.mul,
    "rcp_rn": torch.reciprocal,
    "sqrt_rn": torch.sqrt,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "erfcx": torch.special.erfcx,
    "exp10": lambda x: 10**x,
    "llrint": lambda x: x.round().long(),
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "round": lambda x: x.trunc() + (2 * x.frac()).trunc(),  # ties round away from zero
}


def evaluate_function(name: str, operands: list[np.ndarray]) -> np.ndarray:
    """Computed in float64 and rounded once to the first operand's dtype. Poison propagates."""
    operands = list(np.broadcast_arrays(*operands))
    result = FUNCTIONS[name](*[torch.from_numpy(x.astype(np.float64)) for x in operands]).numpy()
    if result.dtype != np.float64:
        return result
    result = result.astype(operands[0].dtype)
    for operand in operands:
        if operand.dtype.kind == "f":
            _poison.poison_values(result, _poison.is_poison(operand, True))
    return result
