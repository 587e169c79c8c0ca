# This study measures the recovery threshold against d at m* = 1, and its limit as d → ∞.
# See docs/science/limit.md.
output: results/limit

training:
  engine: flow

sweeps:
  - {d: [8, 16, 32], seeds: 400}
  - {d: 64, seeds: 60}

  # Certificates need no training, so they reach much larger d.
  - {d: [8, 16, 32], seeds: 1000, train: false}
  - {d: 64, seeds: 500, train: false}
  - {d: 128, seeds: 200, train: false}
  - {d: 256, seeds: 64, train: false}
  - {d: 512, seeds: 20, train: false}
