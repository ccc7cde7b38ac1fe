"""Starts torchtitan's own trainer on a CPU, by answering the questions that it asks of its GPU."""

import runpy
import types

import torch

torch._utils._get_available_device_type = lambda: "cpu"
vars(torch.cpu).update(
    current_device=lambda: 0,
    empty_cache=lambda: None,
    get_device_name=lambda _device: "CPU",
    get_device_properties=lambda _device: types.SimpleNamespace(total_memory=1 << 34),
    memory_stats=lambda _device: {},
    reset_peak_memory_stats=lambda: None,
)
runpy.run_module("torchtitan.train", run_name="__main__")
