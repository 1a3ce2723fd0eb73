"""The attributes that each operator has, and their types."""

from functools import cache
from typing import Any

import onnx

_TRANSPOSES = "transA transB alpha:FLOAT"
_ATTENTION = "num_heads unidirectional scale:FLOAT mask_filter_value:FLOAT"
_WINDOW = "auto_pad:STRING kernel_shape:INTS pads:INTS strides:INTS"
_NORM = "axis stash_type epsilon:FLOAT"

# ONNX Runtime's operators, which onnx has no schema for. An attribute with no type is an INT.
_MICROSOFT = {
    "Attention": f"{_ATTENTION} do_rotary past_present_share_buffer rotary_embedding_dim "
    "qkv_hidden_sizes:INTS",
    "BiasGelu": "",
    "DequantizeLinear": "axis",
    "DynamicQuantizeLSTM": "hidden_size input_forget direction:STRING clip:FLOAT "
    "activations:STRINGS activation_alpha:FLOATS activation_beta:FLOATS",
    "DynamicQuantizeMatMul": "",
    "EmbedLayerNormalization": "mask_index_type epsilon:FLOAT",
    "FastGelu": "",
    "FusedConv": f"{_WINDOW} dilations:INTS group activation:STRING activation_params:FLOATS",
    "FusedGemm": f"{_TRANSPOSES} beta:FLOAT activation:STRING activation_alpha:FLOAT "
    "activation_beta:FLOAT activation_gamma:FLOAT",
    "FusedMatMul": f"{_TRANSPOSES} transBatchA transBatchB",
    "GatherBlockQuantized": "bits block_size gather_axis quantize_axis",
    "Gelu": "",
    "GroupQueryAttention": "num_heads kv_num_heads causal local_window_size scale:FLOAT "
    "softcap:FLOAT smooth_softmax do_rotary rotary_interleaved qk_output sliding_window_cache "
    "q_norm_epsilon:FLOAT k_norm_epsilon:FLOAT qk_norm_epsilon:FLOAT kv_cache_bit_width "
    "k_quant_type:STRING v_quant_type:STRING",
    "MatMulBnb4": "K N block_size quant_type training_mode transB",
    "MatMulIntegerToFloat": "",
    "MatMulNBits": "K N bits block_size accuracy_level weight_prepacked",
    "MultiHeadAttention": _ATTENTION,
    "QAttention": f"{_ATTENTION} do_rotary past_present_share_buffer",
    "QEmbedLayerNormalization": "epsilon:FLOAT",
    "QGemm": _TRANSPOSES,
    "QLinearAdd": "",
    "QLinearAveragePool": f"{_WINDOW} ceil_mode count_include_pad channels_last",
    "QLinearConcat": "axis",
    "QLinearGlobalAveragePool": "channels_last",
    "QLinearLeakyRelu": "alpha:FLOAT",
    "QLinearMul": "",
    "QLinearSigmoid": "",
    "QLinearSoftmax": "axis opset",
    "QLinearWhere": "",
    "QuantizeLinear": "axis",
    "QuickGelu": "alpha:FLOAT",
    "RotaryEmbedding": "num_heads rotary_embedding_dim interleaved is_packed_batching scale:FLOAT",
    "SimplifiedLayerNormalization": _NORM,
    "SkipLayerNormalization": "epsilon:FLOAT",
    "SkipSimplifiedLayerNormalization": "epsilon:FLOAT",
}
_LISTED = {
    "SimplifiedLayerNormalization": _NORM,
    **{f"com.microsoft.{name}": attributes for name, attributes in _MICROSOFT.items()},
}


@cache
def schema_of(name: str, opset: int) -> onnx.defs.OpSchema | None:
    """An operator that is newer than the opset has its first schema.

    One of `ai.onnx.ml` has its newest, since `opset` is the default domain's.
    """
    domain, _, op_type = name.rpartition(".")
    if domain == "ai.onnx.ml" and onnx.defs.has(op_type, domain):
        return onnx.defs.get_schema(op_type, domain)
    versions = range(opset, max(opset, onnx.defs.onnx_opset_version()) + 1)
    return next((onnx.defs.get_schema(name, v) for v in versions if onnx.defs.has(name, v)), None)


@cache
def attribute_types(name: str, opset: int) -> dict[str, str] | None:
    """The name of each attribute's type, or None for an operator that has no schema."""
    if name in _LISTED:
        entries = (entry.partition(":") for entry in _LISTED[name].split())
        return {key: kind or "INT" for key, _, kind in entries}
    schema: Any = schema_of(name, opset)
    return schema and {key: x.type.name for key, x in schema.attributes.items()}
