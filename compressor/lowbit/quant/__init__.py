"""The types that the other packages share: quantization grids, layer schemes and quantized weights."""
