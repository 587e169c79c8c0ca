# How does the error of one attention head fall with the number of samples?
# See docs/science/attention.md.
output: results/attention
plugins: [config/examples/attention.py]

sweeps:
  d: 100
  m_star: 0.5d
  teacher_scale: 0.7071067811865476  # √0.5, so that A* is Σ wwᵀ/√(m*·d)
  sensing: attention
  init: gaussian
  engine: erm
  weight_decay: 0.5/n
  n_over_d2: [0.02, 0.06, 0.115, 0.1778, 0.2407, 0.3035, 0.4]
  seeds: 8
