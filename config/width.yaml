# How does the recovery threshold fall as the student gets more hidden units? See docs/tutorial.md.
output: results/width
sweeps:
  - d: 16
    m_star: 1
    m: [1, 2, 3, 4, 16]
    precision: 0.05  # add runs until the half-recovery point is known to within ±0.05
model:
  init: gaussian
