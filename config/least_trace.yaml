# This study certifies the threshold of least trace, which is PhaseLift's, against d at m* = 1.
# Its limit is known to be 3, so it tests the extrapolation. See docs/science/phase-retrieval.md.
output: results/least_trace
fit: {success: {column: mse, below: 1e-3}}  # weight decay keeps the student a little off the teacher

sweeps:
  - {d: [16, 32], seeds: 500, train: false, certify: [unique, least-trace]}
  - {d: 64, seeds: 300, train: false, certify: [unique, least-trace]}
  - {d: 128, seeds: 100, train: false, certify: [unique, least-trace]}
  - {d: 256, seeds: 40, train: false, certify: least-trace}
  - {d: 512, seeds: 20, train: false, certify: least-trace}

  # A faint weight decay finds the fit of least trace.
  - d: 16
    engine: flow
    weight_decay: 1e-5
    n: [24, 26, 28, 30, 32, 34, 38, 42]
    seeds: 60
    certify: [unique, least-trace]
