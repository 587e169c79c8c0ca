# How many masks does phase retrieval from coded diffraction patterns need, for a complex signal
# of length 64? See docs/science/phase-retrieval.md.
output: results/diffraction
plugins: [config/examples/diffraction.py]

sweeps:
  d: 128  # the real and imaginary parts of the signal
  sensing: diffraction
  m: 1
  init: [gaussian, spectral]
  engine: erm
  n: [2, 3, 4, 5, 6, 8, 12]  # masks
  seeds: 20
