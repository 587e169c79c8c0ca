# Does Adam or minibatch noise move the recovery threshold at d = 16?
# See docs/guides/dynamics.md.
output: results/optimisers
record: [overlap, mse]

sweeps:
  - &grid
    d: 16
    n: [26, 28, 30, 32, 34, 36, 38, 40, 44, 48]
    seeds: 40
    engine: gd
  - <<: *grid
    engine: sgd
    batch_size: 8
  - <<: *grid
    engine: adam
    batch_size: [n, 8]

training:
  learning_rate: 0.001
  threshold: 0.01
  max_steps: 3e6
