"""What calibrating any torch module needs: its matrices' inputs, their moments, and rounding by those.

The ratios beside the constants compare the mean KL divergence of SmolLM2-135M at Q4_K_M with one choice changed, on
other texts than those of docs/quality.md. Their noise is 3 to 5%.
"""
