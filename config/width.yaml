# How does the threshold fall as the student widens? See docs/tutorial.md.
output: results/width
sweeps:
  - d: 16
    m_star: 1
    m: [1, 2, 3, 4, 16]
    precision: 0.05
model:
  init: gaussian
