# How does the threshold fall as the student widens? See docs/walkthrough.md.
output: results/width
sweeps:
  - d: 16
    m_star: 1
    m: [1, 2, 3, 4, 8, 16]
    alpha: {start: 1.5, stop: 8, step: 0.25}
    seeds: 100
model:
  init: gaussian
