"""Gives the launch check DeepGEMM's three products as the CPU works them out, with and without faults, and prints what
it says of each."""

import json

import torch

from preheat_gemm.launch import launch


class Library:
    def __init__(self, fault):
        self.fault = fault

    def get_mk_alignment_for_contiguous_layout(self):
        return 128

    def fp8_gemm_nt(self, a, b, out):
        (inputs, input_scales), (weights, weight_scales) = a, b
        if self.fault == "no_scales":
            weight_scales = torch.ones_like(weight_scales)
        left = inputs.double() * torch.kron(input_scales, torch.ones(1, 128))
        right = weights.double() * torch.kron(weight_scales, torch.ones(128, 128))[: len(weights)]
        rows = len(out) - (self.fault == "last_row")
        out[:rows] = (left @ right.T)[:rows]

    def weights_of(self, b, group):
        return [part[0 if self.fault == "one_group" else group] for part in b]

    def m_grouped_fp8_gemm_nt_contiguous(self, a, b, out, groups):
        for start in range(0, len(out), 128):
            rows = slice(start, start + 128)
            self.fp8_gemm_nt([part[rows] for part in a], self.weights_of(b, groups[start]), out[rows])

    def fp8_m_grouped_gemm_nt_masked(self, a, b, out, counts, _):
        for group, count in enumerate(counts):
            self.fp8_gemm_nt([part[group, :count] for part in a], self.weights_of(b, group), out[group, :count])


torch.manual_seed(0)
CALLS = [
    {"shape": {"kind": kind, "n": 192, "k": 384, "groups": groups}, "m": m, "alignment": 128}
    for kind, groups, m in [("MASKED", 4, 70), ("CONTIG", 3, 384), ("NORMAL", 1, 5)]
]
FAULTS = ["right", "no_scales", "last_row", "one_group"]
print(json.dumps({fault: [launch(Library(fault), call, "cpu") for call in CALLS] for fault in FAULTS}))
