"""The cases of the CUDA kernels: the common ones that they accept, and one for each path of their own."""

from flaxlap._src.kernels.attention import attention
from flaxlap._src.kernels.elementwise import elementwise
from flaxlap._src.kernels.norm import layer_norm, rms_norm
from flaxlap._src.kernels.slogdet import slogdet
from flaxlap._src.kernels.traces import traces
from tests.kernels import cases

_BIASED = "bias_jacobian bias_laplacian mask diagonal"

# The elementwise kernel for CUDA takes no `prescale`.
_COMMON = {
    name: case
    for name, case in cases.CASES.items()
    if "cuda" in case[0].accepts and "prescale" not in case[2]
}

CASES = _COMMON | {
    "elementwise_largest_team": (elementwise, dict(k=131, r=1, o=8), "second laplacian keep"),
    "elementwise_shared_gram": (elementwise, dict(k=6, r=9, o=32), "second gram:r"),
    "elementwise_offset": (elementwise, dict(k=9, r=3, o=7), "second gram offset"),
    "elementwise_shared_offset": (elementwise, dict(k=5, r=3, o=8), "second laplacian offset:r"),
    "layer_norm_several_warps": (layer_norm, dict(k=2, r=1, o=301), "laplacian diagonal"),
    "layer_norm_many_rows": (layer_norm, dict(k=3, r=21, o=12), "laplacian scale:r"),
    "rms_norm_widest": (rms_norm, dict(k=2, r=1, o=1024), "laplacian"),
    "attention_32_keys": (attention, dict(k=2, h=1, n=5, m=32, d=8, e=4), "bias_laplacian"),
    "attention_psiformer": (attention, dict(k=2, h=1, n=42, m=42, d=64, e=64), ""),
    "attention_33_keys": (attention, dict(k=2, h=1, n=3, m=33, d=3, e=2), "bias_jacobian"),
    "attention_64_keys": (attention, dict(k=2, h=1, n=35, m=64, d=4, e=4), _BIASED),
    "attention_49_keys": (attention, dict(k=2, h=2, n=3, m=49, d=6, e=1), "mask:h"),
    "attention_deep": (attention, dict(k=2, h=2, n=3, m=5, d=136, e=72), "diagonal"),
    "attention_deep_ragged": (attention, dict(k=2, h=1, n=3, m=5, d=67, e=65), ""),
    "slogdet_many_slots": (slogdet, dict(k=27, g=2, n=14), "laplacian diagonal"),
    "slogdet_tiny": (slogdet, dict(k=150, g=1, n=2), ""),
    "slogdet_ferminet": (slogdet, dict(k=4, g=1, n=42), "laplacian"),
    "attention_65_keys": (attention, dict(k=2, h=2, n=17, m=65, d=5, e=3), "bias_jacobian:h mask:h diagonal"),
    "attention_most_keys": (attention, dict(k=2, h=1, n=3, m=256, d=8, e=68), _BIASED),
    "traces_ragged": (traces, dict(k=2, g=2, n=67), ""),
    "traces_largest": (traces, dict(k=1, g=1, n=256), ""),
}

# The first size that each kernel declines.
TOO_LARGE = {
    "norm": (layer_norm, dict(k=1, r=1, o=1025), ""),
    "attention": (attention, dict(k=1, h=1, n=1, m=257, d=1, e=1), ""),
    "slogdet": (slogdet, dict(k=1, g=1, n=65), ""),
    "traces": (traces, dict(k=1, g=1, n=257), ""),
}
