# How many entries of a low-rank matrix does gradient flow need to find the rest,
# and does a small start help? See docs/guides/plugins.md.
output: results/completion
plugins: [config/examples/completion.py]
record: [overlap]

sweeps:
  d: 12
  m_star: [1, 2]
  sensing: entries
  init: gaussian
  init_scale: [0.001, 1]
  engine: flow
  threshold: 0.1
  max_time: 300
  alpha: [1, 2, 3, 4, 6, 8, 11, 15, 20]
  seeds: 12
