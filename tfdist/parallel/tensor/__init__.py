"""Tensor parallelism (Shoeybi et al., 2019, "Megatron-LM"), by partitioning the traced graph.

A step is traced on whole shapes, so no model needs a change. Each op is then given slices where
`routes` has a way to compute it on them, and whole tensors elsewhere, as GSPMD does (Xu et al.,
2021).
"""
