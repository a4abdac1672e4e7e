"""Sound calls of the operators whose arguments must agree in more ways than chance would find."""

import re
from collections import ChainMap

from graphmill_worker.torch_internals import schema_of
from tests.fuzz.arguments import LEAST, T


def floats(*shape):
    return T("float32", shape)


def integers(*shape, values=(1, 0, 1)):
    return T("int64", shape, values)


def _recurrent(gates):
    return {
        "input": floats(3, 2, 2),
        "data": floats(3, 2),
        "batch_sizes": integers(2, values=(2, 1)),
        "hx": [floats(1, 2, 2)] * 2 if gates == 4 else floats(1, 2, 2),
        "params": [floats(2 * gates, 2)] * 2 + [floats(2 * gates)] * 2,
        "has_biases": True,
        "num_layers": 1,
        "dropout": 0.0,
        "bidirectional": False,
        "batch_first": False,
    }


def _cell(gates):
    hx = [floats(2, 2)] * 2 if gates == 4 else floats(2, 2)
    weights = dict.fromkeys(["w_ih", "w_hh"], floats(2 * gates, 2))
    return {"input": floats(2, 2), "hx": hx, "b_ih": None, "b_hh": None, **weights}


def _window(axes):
    return {
        **dict.fromkeys(["self", "input"], floats(2, 2, *[4] * axes)),
        **{name: [2] * axes for name in ("kernel_size", "output_size")},
        **{name: [1] * axes for name in ("stride", "dilation")},
        **{name: [0] * axes for name in ("padding", "output_padding")},
        "weight": floats(2, 2, *[2] * axes),
        "groups": 1,
    }


_ATTENTION = {
    **dict.fromkeys(["src", "query", "key", "value"], floats(2, 3, 4)),
    **dict.fromkeys(["proj_weight", "ffn_weight_1", "ffn_weight_2"], floats(4, 4)),
    **dict.fromkeys(["proj_bias", "ffn_bias_1", "ffn_bias_2"], floats(4)),
    **{f"norm_{part}_{n}": floats(4) for part in ("weight", "bias") for n in (1, 2)},
    "embed_dim": 4,
    "num_head": 2,
    "num_heads": 2,
    "mask": None,
    "mask_type": None,
    "qkv_weight": floats(12, 4),
    "qkv_bias": floats(12),
}
_NORM = {
    **dict.fromkeys(["weight", "bias", "running_mean", "running_var"], floats(2)),
    "input": floats(2, 2, 2),
    "normalized_shape": [2],
    "N": 2,
    "C": 2,
    "HxW": 2,
    "group": 1,
}
_CLASSES = {"self": floats(2, 2), "target": integers(2), "weight": floats(2), "p": 1}

STARTS = {
    "div|mod|remainder|gcd|lcm": {
        "self": integers(2, values=(LEAST,)),
        "other": integers(2, values=(-1,)),
    },
    "1d": _window(1),
    "2d|convolution|im2col": _window(2),
    "3d": _window(3),
    "col2im": _window(2) | {"self": floats(1, 4, 1)},
    "pad2d": {"padding": [1] * 4},
    "unpool2d": {"indices": integers(2, 2, 4, 4)},
    "unpool3d": {"indices": integers(2, 2, 4, 4, 4)},
    "sampler": {"input": floats(2, 2, 2, 2), "grid": floats(2, 2, 2, 2)},
    "sampler_3d": {"input": floats(2, 2, 2, 2, 2), "grid": floats(2, 2, 2, 2, 3)},
    "affine_grid": {"theta": floats(2, 2, 3), "size": [2] * 4},
    "(batch|layer|group|instance|rms)_norm": _NORM,
    "weight_norm": {"v": floats(2, 2), "g": floats(2, 1), "dim": 0},
    "embedding": {"weight": floats(3, 2), "self": floats(3, 2), "indices": integers(4)},
    "embedding_bag": {"offsets": integers(2, values=(0, 2)), "mode": 0, "per_sample_weights": None},
    "lstm$": _recurrent(4),
    "gru$": _recurrent(3),
    "rnn_(relu|tanh)$": _recurrent(1),
    "lstm_cell": _cell(4),
    "gru_cell": _cell(3),
    "multi_head|encoder_layer": _ATTENTION,
    "scaled_dot": dict.fromkeys(["query", "key", "value"], floats(2, 2, 3, 4)) | {"dropout_p": 0.0},
    "nll_loss|cross_entropy_loss|multi_margin": _CLASSES,
    "nll_loss2d": {"self": floats(2, 2, 2, 2), "target": integers(2, 2, 2)},
    "multilabel": {"self": floats(2, 2), "target": integers(2, 2)},
    "ctc_loss": {"log_probs": floats(4, 2, 3), "targets": integers(2, 2, values=(1, 2))},
    "_int_mm": dict.fromkeys(["self", "mat2"], T("int8", (2, 2))),
    "per_channel": {"zero_point": T("int32", (2,)), "quant_min": 0, "quant_max": 9, "axis": 0},
    "_c2[cr]": {"self": T("complex64", (2, 2)), "dim": [1], "normalization": 0},
    "istft": {"self": T("complex64", (3, 4)), "n_fft": 4, "window": T("float32", (4,), (1,))},
    "^stft": {"self": floats(8), "n_fft": 4, "window": floats(4), "return_complex": True},
    "imag$|view_as_real": {"self": T("complex64", (2, 2))},
    "_is_a(ll|ny)_true": {"self": T("bool", (2,))},
    "^item$": {"self": floats()},
    "cross$": dict.fromkeys(["self", "other"], floats(2, 3)),
    "addbmm": {"self": floats(2, 2), "batch1": floats(2, 2, 2), "batch2": floats(2, 2, 2)},
    "addmv": {"self": floats(2), "mat": floats(2, 2)},
    "tensor(inv|solve)": {"self": T("float32", (2, 2), (1, 0, 0)), "other": floats(2), "ind": 1},
    "bilinear$": {"input1": floats(2, 2), "input2": floats(2, 2), "weight": floats(2, 2, 2)},
}
"""By a pattern of the operator's name. A later match overrides an earlier one."""


def start_of(overload, *changes):
    """Those of its arguments that `STARTS` or a change gives."""
    name = overload.overloadpacket.__name__
    matches = [arguments for pattern, arguments in STARTS.items() if re.search(pattern, name)]
    known = ChainMap(*reversed([*matches, *changes]))
    return {p.name: known[p.name] for p in schema_of(overload).arguments if p.name in known}
