"""`npu_device.global_options()`: it refuses an unknown name and a value outside the choices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_SWITCH = (True, False)
_FREE = (
    "graph_memory_max_size variable_memory_max_size fusion_switch_file op_compiler_cache_dir "
    "stream_max_parallel_num op_debug_config debug_dir modify_mixlist op_precision_mode "
    "graph_exec_timeout customize_dtypes stream_sync_timeout event_sync_timeout "
    "graph_compiler_cache_dir enable_scope_fusion_passes hcom_multi_mode"
)

# Each option's choices, None where any value will do, or a section's own options.
CHOICES: Mapping[str, Any] = {
    **dict.fromkeys(_FREE.split()),
    "precision_mode": (
        "force_fp32",
        "allow_fp32_to_fp16",
        "force_fp16",
        "must_keep_origin_dtype",
        "allow_mix_precision",
        "cube_fp16in_fp32out",
        "allow_mix_precision_fp16",
        "allow_mix_precision_bf16",
        "allow_fp32_to_bf16",
    ),
    "precision_mode_v2": (
        "fp16",
        "origin",
        "cube_fp16in_fp32out",
        "mixed_float16",
        "mixed_bfloat16",
    ),
    "deterministic": (0, 1),
    "graph_run_mode": (0, 1),
    "overflow_flag": (0, 1),
    "topo_sorting_mode": (0, 1, None),
    "enable_exception_dump": (0, 1, 2),
    "ac_parallel_enable": ("0", "1"),
    "jit_compile": ("true", "false", "auto"),
    "op_compiler_cache_mode": ("enable", "disable", "force"),
    "hcom_parallel": _SWITCH,
    "is_tailing_optimization": _SWITCH,
    "enable_small_channel": _SWITCH,
    "external_weight": _SWITCH,
    "profiling_config": {"enable_profiling": _SWITCH, "profiling_options": None},
}


class Options:
    """`as_dict` gives what has been set."""

    def __init__(self, choices: Mapping[str, Any] = CHOICES) -> None:
        sections = {name: Options(c) for name, c in choices.items() if isinstance(c, Mapping)}
        vars(self).update(sections, _choices=choices, _sections=sections, _values={})

    def __setattr__(self, name: str, value: Any) -> None:
        choices, values = vars(self)["_choices"], vars(self)["_values"]
        if name not in choices:
            raise ValueError(f"NpuConfig has no option {name}. It has: {', '.join(choices)}")
        if choices[name] is not None and value not in choices[name]:
            raise ValueError(f"{value!r} is not among {choices[name]}")
        values[name] = value

    def as_dict(self) -> dict[str, Any]:
        found = dict(vars(self)["_values"])
        for section in vars(self)["_sections"].values():
            found.update(section.as_dict())
        return found
