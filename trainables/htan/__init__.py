"""HTAN: "A Triple Adversary Network Driven by Hybrid High-Order Attention"."""
